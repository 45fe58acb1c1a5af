// Dispatch's send: writes each token once to every link that leads to one of its experts. A warp
// takes one chunk of one token at a time.
#pragma once

#include "protocol/consumer.cuh"
#include "protocol/ends.cuh"
#include "protocol/producer.cuh"
#include "stages/direct_rows.cuh"

constexpr int kInputBytes = given::kInputBytes;  // A row of x.

struct Tokens {
  const char* x;       // [rows, kInputBytes]
  const char* scales;  // [rows, kScaleBytes], unless the codec makes them.
  Routing routing;
  int are_numbered;  // In the handle, by number_tokens.
};

template <class Team, class Codec>
struct SendTokens {
  struct Shared {
    typename Codec::Shared codec;
    Cells<Team, HomeEnds::kMost> cells;
    Tally tally;
    DirectRows direct_rows;
    u32 claimed;
    bool has_come[kRanks];
  };

  // Before the previous kernel has ended.
  __device__ static void prepare(Shared& shared, const Tokens& tokens) {
    if (tokens.are_numbered) return;
    const Ids& ids = tokens.routing.ids;
    const auto prefetch_rows = [&](const void* rows, i64 row_bytes) {
      const Run run = Run{0, ids.rows}.part_of_block();
      Team::prefetch(rows, run.begin * row_bytes, run.end * row_bytes);
    };
    prefetch_rows(ids.data, ids.row_bytes());
    prefetch_rows(tokens.routing.weights, kTopK * sizeof(float));
    prefetch_rows(tokens.scales, kScaleBytes);
    // The TMA asks for a whole row at once by itself.
    if (!Codec::kUsesTma) prefetch_rows(tokens.x, kInputBytes);
    shared.tally.template clear<Team>();
  }

  // Between the Call's loads and its barrier, so that the ids are loaded at the same time.
  __device__ static void mark(Shared& shared, const Endpoint& self, const Tokens& tokens) {
    if (tokens.are_numbered) return;
    shared.tally.template mark<Team>(tokens.routing.ids, tokens.routing.ids.all(),
                                     [&](int, i64 id) {
                                       if (blockIdx.x == 0) report_bad_input(self, kBadExpert, id);
                                     });
  }

  __device__ SendTokens(const Call& call, Shared& shared, const Tokens& tokens,
                        const Targets& targets, const Handle& handle)
      : call_(call),
        shared_(shared),
        tokens_(tokens),
        targets_(targets),
        numbering_{tokens.routing, handle, shared.tally, tokens.are_numbered != 0},
        producer_{call, {call, numbering_.num_tokens()}},
        codec_(shared.codec) {}

  // `repeated` is the origin of the routing, if that comes from a handle.
  __device__ void run(const u32* repeated) {
    const HomeEnds& ends = producer_.ends;
    const bool is_long = Call::is_long(ends.tokens);
    const Work work{call_.step.sent,
                    ends.tokens,
                    is_long,
                    shared_.cells.kMostTokens,
                    {1, is_long ? 1 : ends.size()},
                    true};
    bool knows_rows = false;
    for_each_job<Team>(
        call_, work, dealing_of_senders(call_, work, kCountsWaves || kDirect),
        &call_.work().sending, shared_.claimed, [&] { announce(repeated); },
        [&](const Job& job) {
          if constexpr (kDirect) {
            if (!knows_rows) find_rows();
            knows_rows = true;
          }
          send(job);
        });
  }

 private:
  static constexpr bool kHasGivenScales = !Codec::kMakesScales && kScaleBytes > 0;
  // The metadata is a part of its own, so that no row waits for its prefix sums.
  static constexpr int kParts = Codec::kChunks + 1;
  using GivenScales = Piece<kHasGivenScales ? kScaleBytes : 1, 1>;

  __device__ void announce(const u32* repeated) const {
    producer_.announce(shared_.cells.all, [&](int link, char* mailbox) {
      const End end = producer_.ends[link];
      const Run ranks =
          kForwards && end.is_rdma() ? ranks_beside(end.peer) : Run{end.peer, end.peer + 1};
#pragma unroll 1
      for (int rank = ranks.begin; rank < ranks.end; ++rank) {
        write_header(reinterpret_cast<Header*>(mailbox)[rank - ranks.begin], rank);
      }
      for (int bin = lane_id(); kDirect && bin < kBins; bin += kLanes) {
        reinterpret_cast<DirectHeader*>(mailbox)->totals[bin] = numbering_.total(bin);
      }
    });
    if (Team::thread() != Team::kThreads - kLanes) return;
    if (!tokens_.are_numbered) record_count(call_.self, tokens_.routing.ids, numbering_.handle);
    Summary& summary = numbering_.handle->summary;
    summary.call = call_.number;
    summary.origin = repeated ? *repeated : call_.number;
    summary.resets = call_.state().resets;
  }

  __device__ void write_header(Header& header, int rank) const {
    for (int expert = lane_id(); expert < experts_on(rank); expert += kLanes) {
      header.tokens_per_expert[expert] = numbering_.total(first_expert_of(rank) + expert);
    }
    if (lane_id() != 0) return;
    header.num_tokens = producer_.ends.tokens;
    header.num_slots = numbering_.total(bin_of_rank(rank));
  }

  // A header also says that its rank's result may be overwritten.
  __device__ void find_rows() const {
    const Consumer<Team, TokenSlots, HomeEnds, false> headers{call_, producer_.ends,
                                                              shared_.has_come};
    headers.await_headers(false);
    if constexpr (Codec::kUsesTma) ptx::fence_bulk_copies();
    // Without one rank's counts this block would misplace its rows at all others.
    bool misses_one = false;
    for (int rank = lane_id(); rank < kRanks; rank += kLanes) misses_one |= !shared_.has_come[rank];
    for (int rank = Team::thread(), is_cut_off = lanes_where(misses_one) != 0;
         is_cut_off && rank < kRanks; rank += Team::kThreads) {
      if (rank != call_.self.rank) lose(call_, rank, kCutOff);
    }
    shared_.direct_rows.template build<Team>(targets_, call_.self.rank,
                                             [&](int rank) { return headers.header_on(rank); });
  }

  __device__ int link_for(int expert) const {
    return expert == kNone ? kNone : producer_.ends.link_to(rank_of(expert));
  }

  __device__ void send(const Job& job) {
    const Batch<Team> batch{job.tokens, job.share_of(producer_.ends.size()), shared_.cells.all};
    const int items = job.tokens.size() * kParts;
    // A part's loads are under way while its slots are found.
    int item = Team::warp();
    if (item < items) start(job.tokens.begin + item / kParts, item % kParts);
    producer_.open(batch, [&](int token, int link) {
      short tag = 0;
#pragma unroll 8
      for (int k = kTopK - 1; k >= 0; --k) {
        if (link_for(numbering_.expert(token, k)) == link) tag = k + 1;
      }
      return Cell{nullptr, tag};
    });
#pragma unroll 1
    while (item < items) {
      finish(batch, job.tokens.begin + item / kParts, item % kParts, job.share == 0);
      item += Team::kWarps;
      if (item < items) start(job.tokens.begin + item / kParts, item % kParts);
    }
    codec_.precede_release();
    producer_.publish(batch);
  }

  __device__ void start(int token, int part) {
    if (part < Codec::kChunks) return codec_.start(tokens_.x + i64(token) * kInputBytes, part);
    if (!tokens_.are_numbered && lane_id() < kTopK)
      weight_ = tokens_.routing.weight(token * kTopK + lane_id());
    if (kHasGivenScales) scales_.load(tokens_.scales + i64(token) * kScaleBytes, 0);
  }

  // Lane k holds the token's choice number k.
  __device__ void finish(const Batch<Team>& batch, int token, int part, bool records) {
    const int k = lane_id();
    Numbered choice;
    if (k < kTopK && (kDirect || part == Codec::kChunks)) {
      choice = numbering_.choice(token, k, weight_);
    } else if (k < kTopK) {
      choice.expert = numbering_.expert(token, k);
    }
    // A token crosses a link once, however many experts it meets there.
    const Cell cell = batch.at(token, link_for(choice.expert));
    char* slot = cell.tag == k + 1 ? cell.slot : nullptr;
    char* payload = slot;
    char* scales = slot ? slot + kScalesOffset : nullptr;
    if constexpr (kDirect) {
      const int row =
          shared_.direct_rows.row_to_fill(targets_.layout, choice, cell.slot != nullptr);
      char* result = row == kNone ? nullptr : shared_.direct_rows.results[rank_of(choice.expert)];
      payload = result ? result + i64(row) * kPayloadBytes : nullptr;
      if (!kScalesInSlot)
        scales = result ? result + targets_.scales_offset + i64(row) * kScaleBytes : nullptr;
    }
    if (part < Codec::kChunks) return codec_.finish(payload, scales, part);

    send_metadata(cell.slot, slot != nullptr, choice);
    for (int index = 0; kHasGivenScales && index < GivenScales::kPerRow; ++index) {
      if (index > 0) scales_.load(tokens_.scales + i64(token) * kScaleBytes, index);
      for_each_address<kTopK>(scales, [&](char* to) { scales_.store(to, index); });
    }
    if (records && !tokens_.are_numbered && k < kTopK)
      choice.record(numbering_.handle, token * kTopK + k);
  }

  // One lane `leads` for each slot.
  __device__ static void send_metadata(char* slot, bool leads, const Numbered& choice) {
    const int k = lane_id();
    // An expert that is named twice gets the sum of the weights, at its first mention.
    const u32 mentions = lanes_sharing(choice.expert);
    const bool is_first = first_lane(mentions) == k;
    float weight = choice.weight;
    for (u32 repeats = lanes_where(choice.expert != kNone && !is_first); repeats;
         repeats = without_first(repeats)) {
      const float repeated = from_lane(choice.weight, first_lane(repeats));
      if (mentions >> first_lane(repeats) & 1) weight += repeated;
    }
    Choice own;
    if (slot && is_first)
      own = Choice::of(choice.expert - first_expert_behind(rank_of(choice.expert)), choice.position,
                       weight);
    for_each_address<kTopK>(leads ? slot : nullptr, [&](char* to) {
      if (k >= kTopK) return;
      metadata_in(to).choices[k] = to == slot ? own : Choice{};
      if (kForwards || (leads && to == slot))
        metadata_in(to).ordinals[kForwards ? k : 0] = choice.ordinal;
    });
  }

  const Call& call_;
  Shared& shared_;
  const Tokens& tokens_;
  const Targets& targets_;
  const Numbering numbering_;
  const Producer<Team, TokenSlots, HomeEnds, Codec::kUsesTma> producer_;
  Codec codec_;
  GivenScales scales_;
  float weight_ = 1.0f;
};
