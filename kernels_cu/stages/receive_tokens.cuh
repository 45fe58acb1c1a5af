// Dispatch's receive: copies each token to its rows: from its slot, or in a direct dispatch from
// the one row that the sender filled. A warp takes one chunk of one token at a time.
#pragma once

#include "core/row_copy.cuh"
#include "stages/labels.cuh"
#include "stages/map_rows.cuh"

template <class Team>
struct ReceiveTokens {
  // The slots are in the L2 cache, from where registers are quicker than the TMA.
  using Copy = VectorCopy<kPayloadBytes>;
  using Incoming = Batch<Team, kRanks>;

  struct Shared {
    typename Incoming::Cells cells;
    Sources sources;
    u32 claimed;
    u32 voids;  // Whether this team has to look for sources that were lost midway.
  };

  // For a call in which no rank has more than so many tokens.
  __device__ static Jobs<Team> jobs_for(const Step& step, int tokens) {
    const auto sharing = tokens <= kDenseTokens ? Sharing::kIfBlocksAreIdle : Sharing::kNever;
    return jobs_of_receivers<Team>(step, {step.received, tokens, Call::is_long(tokens),
                                          Incoming::kMostTokens, kRanks, sharing});
  }

  __device__ ReceiveTokens(const Call& call, Shared& shared, const Result& out,
                           const Handle& handle)
      : call_(call),
        shared_(shared),
        out_(out),
        consumer_{call, {call, shared.sources.tokens_from}, shared.sources.has_come},
        labels_{call, shared.sources.map, out, handle} {}

  // The `jobs` are for the expected number of tokens.
  __device__ void run(Jobs<Team> jobs) {
    if (Team::thread() == 0) shared_.voids = 0;
    consumer_.look_ahead(Incoming{jobs.first.tokens, jobs.first.share, shared_.cells});
    CountsHandoff::take();
    if (const int longest = largest_of(shared_.sources.tokens_from); !jobs.suit(longest)) {
      jobs = jobs_for(call_.step, longest);
      consumer_.early_flag = 0;
    }
    jobs.for_each(call_, &call_.work().receiving, shared_.claimed,
                  [&](const Job& job) { receive(job); });
    await_map();
    if (call_.step.received.end == 0) return;
    ptx::admit_next_kernel();
    // Nothing reads what an indexed row of a missed token comes to.
    if (!out_.layout.is_indexed()) void_missed_sources();
  }

 private:
  // As late as can be, so that the first rows are loaded meanwhile.
  __device__ void await_map() {
    if (!has_map_) MapHandoff::take();
    has_map_ = true;
  }

  __device__ void receive(const Job& job) {
    const Incoming batch{job.tokens, job.share, shared_.cells};
    consumer_.open(batch, [&](Cell& cell, int token, int source) {
      if (Handle::is_dense(token)) labels_.note_dense(cell, token, source);
      if (cell.tag != kMissed) return;
      atomicExch(&call_.state().missed_in[source], call_.number);
      atomicOr(&shared_.voids, 1u);
    });
    // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
    if (job.is_last) ptx::admit_next_kernel();
    if (!Handle::is_dense(job.tokens.end - 1)) {
      await_map();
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
            if (!kDirect && job.is_long)
              discard_chunk<kPayloadBytes, Copy::kChunkBytes, 1>(cell.slot, chunk);
          });
    }
    labels_.label(batch, [&] { await_map(); });
    await_map();
    consumer_.release(batch, job.is_long);
  }

  __device__ char* payload_of(int row) const {
    return row == kNone ? nullptr : out_.x + i64(row) * kPayloadBytes;
  }

  // Lane k fills the row of the token's choice number k.
  __device__ void place(const Cell& cell, int source, int chunk) {
    const int k = lane_id();
    const Delivery delivery = labels_.delivery(cell, source);
    const Choice choice = delivery.metadata.choices[min(k, kTopK - 1)];
    Copy copy;
    ScaleCopy scales;
    if (kScalesInSlot && chunk == 0) scales.start(cell.slot + kScalesOffset);
    if constexpr (!kDirect) copy.start(cell.slot, chunk, true);
    await_map();
    int row = delivery.row_to_fill(k, choice);
    if constexpr (!kDirect) copy.finish(payload_of(row), chunk, true);
    if (kScalesInSlot && chunk == 0) scales.finish(out_, row);

    if constexpr (kDirect) {
      const u32 rows = lanes_where(row != kNone);
      if (!without_first(rows)) return;
      const int filled = from_lane(row, first_lane(rows));
      if (k == first_lane(rows)) row = kNone;
      copy.start(payload_of(filled), chunk, false);
      if (!kScalesInSlot && chunk == 0) {
        scales.start(out_.scales + i64(filled) * kScaleBytes);
        scales.finish(out_, row);
      }
      copy.finish(payload_of(row), chunk, true);
    }
  }

  // With masks the result has to be right, so the last team does this, when no other writes a row.
  // Without, an error is raised, and it is enough that no row keeps a wild label.
  __device__ void void_missed_sources() {
    if constexpr (kMasks) {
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
        void_rows<Team>(out_, shared_.sources.map, base + first_lane(missed));
      }
    }
  }

  const Call& call_;
  Shared& shared_;
  const Result& out_;
  Consumer<Team, TokenSlots, ExpertEnds, false> consumer_;
  const Labels labels_;
  bool has_map_ = false;
};
