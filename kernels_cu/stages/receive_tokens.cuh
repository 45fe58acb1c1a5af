// Dispatch's receive: copies each token to its rows: from its slot, or in a direct dispatch from
// the one row that the sender filled. A warp takes one chunk of one token at a time.
#pragma once

#include "protocol/producer.cuh"
#include "stages/labels.cuh"
#include "stages/map_rows.cuh"

template <class Team>
struct ReceiveTokens {
  using Incoming = Batch<Team, kRanks>;

  struct Shared {
    typename Incoming::Cells cells;
    Sources sources;
    u32 claimed;
    u32 must_void;  // Whether this team has to look for sources that were lost midway.
  };

  __device__ ReceiveTokens(const Call& call, Shared& shared, const Result& out,
                           const Handle& handle)
      : call_(call),
        shared_(shared),
        out_(out),
        scales_(out),
        consumer_{call, {call, shared.sources.tokens_from}, shared.sources.has_come},
        labels_{call, shared.sources.map, out, handle} {}

  // `begin` is as for SendTokens. The jobs are first made for `own`, this rank's number of tokens,
  // which is most often every rank's.
  template <class Begin>
  __device__ void run(Begin begin, int own) {
    const int half = likely_half(call_);
    Jobs<Team> jobs = jobs_for(own);
    if (Team::thread() == 0) shared_.must_void = 0;
    begin(Team{}, [&] {
      consumer_.look_at_flags(half, Incoming{jobs.first.tokens, jobs.first.share, shared_.cells});
    });
    finish_earlier_puts<Team>(call_);
    CountsHandoff::take();
    if (const int longest = largest_of(shared_.sources.tokens_from); !jobs.suit(longest)) {
      jobs = jobs_for(longest);
      consumer_.early_flag = 0;
    }
    jobs.for_each(call_, &WorkCounters::receiving, shared_.claimed,
                  [&](const Job& job) { receive(job); });
    await_map();
    if (call_.step.received.end == 0) return;
    ptx::admit_next_kernel();
    // In the indexed layout no combine reads the rows of a missed token, so they can hold anything.
    if (!out_.layout.is_indexed()) void_missed_sources();
  }

 private:
  // For a call in which no rank has more than so many tokens.
  __device__ Jobs<Team> jobs_for(int tokens) const {
    const auto sharing =
        tokens <= smaller(kDenseTokens, kWindow) ? Sharing::kIfBlocksAreIdle : Sharing::kNever;
    return jobs_of_receivers<Team>(call_.step, {call_.step.received, tokens, Call::is_long(tokens),
                                                Incoming::kMostTokens, kRanks, sharing});
  }

  // Waits for the mappers' RowMap, as late as can be, so that the first rows load meanwhile.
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
      atomicOr(&shared_.must_void, 1u);
    });
    // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
    if (job.is_last) ptx::admit_next_kernel();
    if (!Handle::is_dense(job.tokens.end - 1)) {
      await_map();
      const int first = max(job.tokens.begin, kDenseTokens);
#pragma unroll 1
      for (int token = first + Team::warp(); token < job.tokens.end; token += Team::kWarps) {
        labels_.allocate_arrivals(batch, token);
      }
      Team::sync();
    }
    const bool are_in_place = kDirect && !kScalesInSlot && out_.layout.is_by_rank();
    if (!are_in_place) {
      batch.template for_each_slot<kRowParts>(
          [&](const Cell& cell, int, int source, int part) { place(cell, source, part); });
    }
    labels_.label(batch, [&] { await_map(); });
    await_map();
    consumer_.release(batch, job.is_long);
  }

  // Lane k finds the row of the token's choice number k. Slots are in the L2 cache, from where
  // registers are quicker than the TMA.
  __device__ void place(const Cell& cell, int source, int index) {
    const int k = lane_id();
    const Delivery delivery = labels_.delivery(cell, source, k);
    RowPart part{index};
    if constexpr (!kDirect) part.load_payload(cell.slot);
    if constexpr (kScalesInSlot) part.load_scales(cell.slot + kScalesOffset);
    await_map();
    const int own = delivery.row_to_fill();
    if constexpr (kDirect) return fill_from_first(part, own);
    for_each_of_lanes(own, own >= 0, [&](int row) {
      part.store_payload(out_, row);
      part.store_scales(scales_, row);
    });
    discard_chunk<kPayloadBytes, PayloadPiece::kPieceBytes, 1>(cell.slot, index);
  }

  // In a direct dispatch the sender has filled the first of the token's rows here, less any scales
  // that came in the slot. This copies it to the others. `own` is this lane's row, if not negative.
  __device__ void fill_from_first(RowPart& part, int own) const {
    const u32 lanes = lanes_where(own >= 0);
    const int filled = from_lane(own, first_lane(lanes));
    if (without_first(lanes)) {
      part.load_payload(out_.x + i64(filled) * kPayloadBytes);
      if (!kScalesInSlot) part.load_scales(out_.scales + i64(filled) * kScaleBytes);
    }
    for_each_of_lanes(own, own >= 0, [&](int row) {
      if (row != filled) part.store_payload(out_, row);
      if (row != filled || kScalesInSlot) part.store_scales(scales_, row);
    });
  }

  // Empties the rows of sources that were lost between their header and their last token. With
  // masks the result has to be right, so the last block does this, when no other writes a row.
  // Without, an error is raised, and it is enough that no row keeps a label that was never written.
  __device__ void void_missed_sources() {
    if constexpr (kMasks) {
      Team::sync();
      if (Team::thread() == 0) {
        u32& finished = call_.state().finished_blocks;
        shared_.must_void = ptx::add_acquire_release(&finished, 1) == gridDim.x - 1;
        if (shared_.must_void) finished = 0;
      }
      Team::sync();
    }
#pragma unroll 1
    for (int base = 0; shared_.must_void && base < kRanks; base += kLanes) {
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
  const ScaleMatrix scales_;
  Consumer<Team, TokenSlots, ExpertEnds, false> consumer_;
  const Labels labels_;
  bool has_map_ = false;
};
