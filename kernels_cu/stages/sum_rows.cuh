// Replies that are sums: a token's rows of `y` are added with their weights, and one row goes home.
//
// A group of warps goes through a job's terms side by side, each warp with one piece of every row.
// So all have the same work, however many rows each token has.
#pragma once

#include "core/piece_queue.cuh"
#include "stages/reply_rows.cuh"

template <class Team>
struct SumRows {
  using Sum = WeightedSum<given::kSendSumUnits>;
  static constexpr int kDepth = given::kSendSumRows;
  using Queue = PieceQueue<typename Sum::RowPiece, kDepth>;
  static constexpr bool kUsesTma = false;

  static constexpr int kGroupWarps = smaller(Sum::kPerRow, larger(Team::kWarps, 1));
  static constexpr int kGroups = larger(Team::kWarps / kGroupWarps, 1);

  struct Shared {
    typename Queue::Stages stages[kGroups * kGroupWarps];
  };

  // From the far end of the team, since its first warp finds the slots.
  __device__ SumRows(Shared& shared, const ExpertOutputs& outputs, int)
      : outputs_(outputs),
        warp_(Team::kWarps - 1 - Team::warp()),
        queue_{shared.stages[has_work() ? warp_ : 0]} {}

  __device__ void start(const Replies<Team>& replies) {
    if (has_work()) request_first(replies, warp_ % kGroupWarps);
  }

  __device__ void fill(const Replies<Team>& replies) {
    if (!has_work()) return;
#pragma unroll 1
    for (int piece = warp_ % kGroupWarps;; request_first(replies, piece)) {
      sum_up(replies, piece);
      piece += kGroupWarps;
      if (kGroupWarps == Sum::kPerRow || piece >= Sum::kPerRow) return;
    }
  }

 private:
  static constexpr u32 kNoTerm = ~0u;

  __device__ bool has_work() const { return warp_ < kGroups * kGroupWarps; }

  // Lane i looks at term `first + i`. Neighbouring cells go to different groups, along both tokens
  // and links.
  __device__ u32 own_terms_from(const Replies<Team>& replies, u32 first) const {
    const u32 term = first + lane_id(), cell = term / kTopK;
    const bool is_own =
        kGroups == 1 || (cell / kRanks + cell % kRanks) % kGroups == warp_ / kGroupWarps;
    return lanes_where(is_own && replies.batch.has(cell) && outputs_.has(replies.term(term).row));
  }

  __device__ u32 next_term(const Replies<Team>& replies) {
#pragma unroll 1
    while (!unseen_) {
      window_ += kLanes;
      if (window_ >= replies.batch.end() * kTopK) return kNoTerm;
      unseen_ = own_terms_from(replies, window_);
    }
    const u32 term = window_ + first_lane(unseen_);
    unseen_ = without_first(unseen_);
    return term;
  }

  __device__ void request(const Replies<Team>& replies, int number, int piece) {
#pragma unroll
    for (int i = 1; i < kDepth; ++i) queued_[i - 1] = queued_[i];
    const u32 term = queued_[kDepth - 1] = next_term(replies);
    if (term == kNoTerm) return queue_.skip();
    queue_.request(number, outputs_.y + u64(u32(replies.term(term).row)) * kRowBytes, piece);
  }

  __device__ void request_first(const Replies<Team>& replies, int piece) {
    window_ = 0;
    unseen_ = own_terms_from(replies, 0);
#pragma unroll 1
    for (int number = 0; number < kDepth; ++number) request(replies, number, piece);
  }

  __device__ void sum_up(const Replies<Team>& replies, int piece) {
#pragma unroll 1
    for (int number = 0; queued_[0] != kNoTerm;) {
      const u32 cell = queued_[0] / kTopK;
      char* slot = replies.batch.cells[cell].slot;
      Sum sum(piece);
#pragma unroll 1
      do {
        const float weight = outputs_.is_weighted ? replies.term(queued_[0]).weight : 1.0f;
        sum.add(queue_.take(number), weight);
        request(replies, number++ + kDepth, piece);
      } while (queued_[0] / kTopK == cell);
      if (slot) sum.template store<false>(slot);
    }
  }

  const ExpertOutputs& outputs_;
  const u32 warp_;
  const Queue queue_;
  u32 queued_[kDepth] = {};  // Their terms, the oldest first.
  int window_ = 0;           // The first of the 32 terms that `unseen_` is about.
  u32 unseen_ = 0;
};
