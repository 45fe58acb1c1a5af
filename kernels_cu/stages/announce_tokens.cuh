// Dispatch's headers: each rank learns how many tokens will come to each of its experts.
#pragma once

#include "protocol/ends.cuh"
#include "protocol/producer.cuh"
#include "stages/message.cuh"
#include "stages/numbering.cuh"

// The whole warp calls this.
__device__ inline void write_header(Header& header, int rank, const Numbering& numbering,
                                    const GivenCounts& counts, int tokens) {
  const int slots = numbering.total(bin_of_rank(rank));
  for_each_lane<kMostLocalExperts>(kDirect ? 0 : experts_on(rank), [&](int expert) {
    const int id = first_expert_of(rank) + expert;
    header.tokens_per_expert[expert] =
        kPadsChoices && counts.data ? counts[id] : numbering.total(id);
  });
  if (lane_id() != 0) return;
  header.num_tokens = tokens;
  const int columns = kPadsChoices && tokens > 0 ? numbering.routing.ids.columns.count() : 0;
  header.num_slots = slots | columns << kSlotBits;
}

// Also writes the handle's summary. If this dispatch repeats an earlier handle's routing,
// `repeated` points to that one's Summary::origin.
template <class Team>
__device__ inline void announce_tokens(const Call& call, const Jobs<Team>& jobs,
                                       AnnouncerShared<Team, HomeEnds>& shared,
                                       const Numbering& numbering, const GivenCounts& counts,
                                       const u32* repeated) {
  const Producer<Team, TokenSlots, HomeEnds, false> producer{call, {call, numbering.num_tokens}};
  producer.announce(jobs, &WorkCounters::announcing, shared, [&](int link, char* mailbox) {
    const Run ranks = producer.ends.ranks_behind(link);
#pragma unroll 1
    for (int rank = ranks.begin; rank < ranks.end; ++rank) {
      write_header(reinterpret_cast<Header*>(mailbox)[rank - ranks.begin], rank, numbering, counts,
                   producer.ends.tokens);
    }
#pragma unroll 4
    for (int bin = lane_id(); kDirect && bin < kBins; bin += kLanes) {
      reinterpret_cast<int*>(mailbox)[field_of_bin(ranks.begin, bin)] = numbering.total(bin);
    }
  });

  if (call.step.sent.begin > 0 || Team::spare_thread() != 0) return;
  if (!numbering.is_in_handle) record_count(call.self, numbering.routing.ids, numbering.handle);
  Summary& summary = numbering.handle->summary;
  summary.call = call.number;
  summary.origin = repeated ? *repeated : call.number;
  summary.resets = call.state().resets;
}
