// Dispatch's mappers: wait for the sources' headers and lay the result out from them, while the
// receivers wait for tokens. Then they fill in all that no token does.
#pragma once

#include "protocol/consumer.cuh"
#include "protocol/ends.cuh"
#include "stages/result.cuh"
#include "stages/totals.cuh"

// Which of the rows that hold no token are zeroed: the gaps are those that alignment leaves.
enum Zeroing { kNoRows = 0, kGaps = 1, kUnusedRows = 2 };

// What the mappers find out for the receivers. Lives in shared memory.
struct Sources {
  int tokens_from[kRanks];  // These two are handed over first, and the map later.
  bool has_come[kRanks];
  RowMap map;
};

using CountsHandoff = Handoff<Mappers, Receivers, kFirstSpareBarrier>;
using MapHandoff = Handoff<Mappers, Receivers, kFirstSpareBarrier + 1>;

template <class Team>
struct MapRows {
  const Call& call;
  Sources& sources;
  const Result& out;
  const Handle& handle;
  const Totals& totals;
  Counted* counted;  // May be null.

  // Given no tokens to receive, it only works out the rows needed. For `begin` see dispatch.cu.
  template <class Begin>
  __device__ void run(Begin begin, int zeroing) const {
    Consumer<Team, TokenSlots, ExpertEnds, false> headers{
        call, {call, sources.tokens_from}, sources.has_come};
    const int local_experts = experts_on(call.self.rank);
    const int warp = Team::warp();
    RowMap& map = sources.map;
    const int half = likely_half(call);
    begin(Team{}, [&] { headers.look_at_headers(half); });
    headers.await_counts(true, sources.tokens_from, handle.most_tokens);
    CountsHandoff::give();
    map.build<Team>(warp, out.layout, local_experts, headers);
    MapHandoff::give();

    const Part part = call.step.received;
    if (part.begin > 0) return;
    Team::sync();
    if (part.end == 0) {
      if (Team::thread() == 0) handle->summary.rows_needed = map.rows_needed(out.layout);
      if (kWritesTotals && counted && Team::spare_warp() == 0)
        report_counts(*counted, map, headers);
      return;
    }
    // A warp for each task, since one that did them all would be the last of a short call to end.
    const int spare = Team::spare_warp(), last = Team::grid_warps() - 1;
    if (spare == 0) record_sources();
    if (spare == min(1, last)) write_counts(out, map, local_experts);
    if (spare == min(2, last)) add_to_statistics(local_experts);
    if constexpr (kWritesTotals) {
      if (spare == min(3, last))
        write_expert_totals(totals, map, out.layout.is_by_rank(), local_experts);
      write_source_totals<Team>(totals, map, call.self.rank, local_experts);
    }
    if (out.layout.is_indexed()) return;
    label_unused_rows<Team>(out, map);
    if (zeroing == kUnusedRows) zero_unused_rows<Team>(out, map);
    if (zeroing == kGaps) zero_padding<Team>(out, map, local_experts);
  }

 private:
  __device__ void record_sources() const {
    const RowMap& map = sources.map;
    const int needed = map.rows_needed(out.layout);
    if (lane_id() == 0 && needed > out.layout.capacity) {
      call.status().rows_needed = max(+call.status().rows_needed, needed);
    }
    for_each_lane<kRanks>(kRanks, [&](int source) {
      if (out.source_counts) out.source_counts[source] = map.arrivals_from(source);
      handle->tokens_from[source] = sources.tokens_from[source];
      handle->first_arrival[source] = map.first_arrival[source];
    });
  }

  __device__ void add_to_statistics(int local_experts) const {
    const RowMap& map = sources.map;
    for_each_lane<kRanks>(kRanks, [&](int source) {
      atomicAdd(&call.statistics().tokens_from[source], u64(map.arrivals_from(source)));
    });
    for_each_lane<kMostLocalExperts>(local_experts, [&](int expert) {
      atomicAdd(&call.statistics().tokens_for[expert], u64(map.tokens_of(expert)));
    });
  }
};
