// Dispatch's receive: lays the result out from the sources' headers, then copies each token to its
// rows: from its slot, or in a direct dispatch from the one row that the sender filled. A warp
// takes one chunk of one token at a time.
#pragma once

#include "core/row_copy.cuh"
#include "protocol/consumer.cuh"
#include "protocol/ends.cuh"
#include "stages/labels.cuh"

template <class Team>
struct ReceiveTokens {
  using Copy = RowCopy<Team, kPayloadBytes>;
  // They lay the result out while the first warps wait for flags, and fill in what no token does.
  using Mappers = typename Team::template UpperHalf<kSpareBarrier>;
  using Incoming = Batch<Team, kRanks>;

  struct Shared {
    typename Copy::Shared copy;
    typename Incoming::Cells cells;
    RowMap map;
    int tokens_from[kRanks];
    u32 claimed;
    u32 voids;  // Whether this team has to look for sources that were lost midway.
    bool has_come[kRanks];
  };

  __device__ ReceiveTokens(const Call& call, Shared& shared, const Result& out,
                           const Handle& handle)
      : call_(call),
        shared_(shared),
        out_(out),
        consumer_{call, {call, shared.tokens_from}, shared.has_come},
        labels_{call, shared.map, out, handle},
        copy_(shared.copy) {}

  // Given no tokens to receive, it only works out the rows needed.
  __device__ void run(bool zeroes_unused) {
    const Part part = call_.step.received;
    const int local_experts = experts_on(call_.self.rank);
    RowMap& map = shared_.map;
    if (Team::thread() == 0) shared_.voids = 0;
    consumer_.await_counts(true, shared_.tokens_from);
    if (Mappers::has_this_warp())
      map.template build<Mappers>(out_.layout, local_experts, consumer_);

    const int longest = largest_of(shared_.tokens_from);
    const int most_shares = longest <= kDenseTokens ? kRanks : 1;
    const Work work{part, longest, Call::is_long(longest), Incoming::kMostTokens, most_shares};
    bool has_had_a_job = false;
    Jobs<Team>(call_, work, dealing_of_receivers(work))
        .for_each(&call_.work().receiving, shared_.claimed, [&](const Job& job) {
          receive(job, work.is_long);
          has_had_a_job = true;
        });
    // The map needs a barrier, and a job has one.
    if (!has_had_a_job) Team::sync();
    if (part.end == 0) {
      if (Team::thread() == 0) labels_.handle->summary.rows_needed = map.rows_needed(out_.layout);
      return;
    }
    ptx::admit_next_kernel();

    if (part.begin == 0 && Mappers::has_this_warp()) {
      if (Mappers::spare_warp() == 0) summarize(local_experts);
      label_unused_rows<Mappers>(out_, map);
      if (zeroes_unused) {
        zero_unused_rows<Mappers>(out_, map);
      } else {
        zero_padding<Mappers>(out_, map, local_experts);
      }
    }
    void_missed_sources();
    copy_.precede_exit();
  }

 private:
  __device__ void receive(const Job& job, bool is_long) {
    const Incoming batch{job.tokens, job.share_of(kRanks), shared_.cells};
    consumer_.open(batch, [&](Cell& cell, int token, int source) {
      if (Handle::is_dense(token)) labels_.note_dense(cell, token, source);
      if (cell.tag != kMissed) return;
      atomicExch(&call_.state().missed_in[source], call_.number);
      atomicOr(&shared_.voids, 1u);
    });
    // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
    if (job.is_last) ptx::admit_next_kernel();
    if (!Handle::is_dense(job.tokens.end - 1)) {
      const int first = max(job.tokens.begin, kDenseTokens);
#pragma unroll 1
      for (int token = first + Team::warp(); token < job.tokens.end; token += Team::kWarps) {
        labels_.make_room(batch, token);
      }
      Team::sync();
    }
    const bool are_in_place = kDirect && !kScalesInSlot && out_.layout.is_by_rank();
    if (!are_in_place) {
      batch.template for_each_slot<Copy::kChunks>(
          [&](const Cell& cell, int, int source, int chunk) {
            place(cell, source, chunk);
            if (!kDirect && is_long)
              discard_chunk<kPayloadBytes, Copy::kChunkBytes, 1>(cell.slot, chunk);
          });
    }
    labels_.label(batch);
    consumer_.release(batch, is_long);
  }

  __device__ char* payload_of(int row) const {
    return row == kNone ? nullptr : out_.x + i64(row) * kPayloadBytes;
  }

  // Lane k fills the row of the token's choice number k.
  __device__ void place(const Cell& cell, int source, int chunk) {
    const int k = lane_id();
    const Delivery delivery = labels_.delivery(cell, source);
    const Choice choice = delivery.metadata.choices[min(k, kTopK - 1)];
    ScaleCopy scales;
    if (kScalesInSlot && chunk == 0) scales.start(cell.slot + kScalesOffset);
    if constexpr (!kDirect) copy_.start(cell.slot, chunk, true);
    int row = k < kTopK ? max(delivery.row(k, choice), kNone) : kNone;
    if constexpr (!kDirect) copy_.finish(payload_of(row), chunk, true);
    if (kScalesInSlot && chunk == 0) scales.finish(out_, row);

    if constexpr (kDirect) {
      const u32 rows = lanes_where(row != kNone);
      if (!without_first(rows)) return;
      const int filled = from_lane(row, first_lane(rows));
      if (k == first_lane(rows)) row = kNone;
      copy_.start(payload_of(filled), chunk, false);
      if (!kScalesInSlot && chunk == 0) {
        scales.start(out_.scales + i64(filled) * kScaleBytes);
        scales.finish(out_, row);
      }
      copy_.finish(payload_of(row), chunk, true);
    }
  }

  // One warp records the totals, and adds them to the statistics.
  __device__ void summarize(int local_experts) const {
    const RowMap& map = shared_.map;
    const Handle& handle = labels_.handle;
    const int needed = map.rows_needed(out_.layout);
    if (lane_id() == 0 && needed > out_.layout.capacity) {
      call_.status().rows_needed = max(+call_.status().rows_needed, needed);
    }
    for_each_lane<kRanks>(kRanks, [&](int source) {
      const int count = map.first_arrival[source + 1] - map.first_arrival[source];
      atomicAdd(&call_.statistics().tokens_from[source], u64(count));
      if (out_.source_counts) out_.source_counts[source] = count;
      handle->tokens_from[source] = shared_.tokens_from[source];
      handle->first_arrival[source] = map.first_arrival[source];
    });
    write_counts(out_, map, local_experts);
    for_each_lane<kMostLocalExperts>(local_experts, [&](int expert) {
      atomicAdd(&call_.statistics().tokens_for[expert],
                u64(map.end_of(expert) - map.begin_of(expert)));
    });
  }

  // With masks the result has to be right, so the last team does this, when no other writes a row.
  // Without, an error is raised, and it is enough that no row keeps a wild label.
  __device__ void void_missed_sources() {
    if constexpr (kMasks) {
      copy_.precede_release();
      Team::sync();
      if (Team::thread() == 0) {
        u32& finished = call_.state().finished_blocks;
        shared_.voids = ptx::add_acquire_release(&finished, 1) == gridDim.x - 1;
        if (shared_.voids) finished = 0;
      }
      Team::sync();
    }
#pragma unroll 1
    for (int base = 0; shared_.voids && base < kRanks; base += kLanes) {
      const int source = base + lane_id();
      const bool is_missed =
          source < kRanks &&
          ptx::load_relaxed_system(&call_.state().missed_in[source]) == call_.number;
      for (u32 missed = lanes_where(is_missed); missed; missed = without_first(missed)) {
        void_rows<Team>(out_, shared_.map, base + first_lane(missed));
      }
    }
  }

  const Call& call_;
  Shared& shared_;
  const Result& out_;
  const Consumer<Team, TokenSlots, ExpertEnds, Copy::kUsesTma> consumer_;
  const Labels labels_;
  Copy copy_;
};
