// The rows that a combine sends home, and how it copies them from `y`.
#pragma once

#include "core/row_copy.cuh"
#include "format/weighted_sum.cuh"
#include "stages/replies.cuh"

// In an exact reduction a reply is a row for each expert, and not a rank's sum.
constexpr bool kRowForEachExpert = given::kRowForEachExpert;
// A token has at most kTopK such rows from all ranks together, so they can share the home's
// mailboxes: the row for choice k goes to that of link `k % kLinks`, whoever sends it. That is
// ruled out with masks, where a lost rank may write late, and across nodes, where a put fills one
// mailbox.
constexpr bool kSharesMailboxes = kRowForEachExpert && !kCountsWaves;
constexpr int kMostReplyRows =
    kSharesMailboxes ? ceil_div(kTopK, kLinks) : smaller(kTopK, kMostLocalExperts);

// The caller gives a weight for each row of y, in place of the dispatch's for each choice.
constexpr bool kHasRowWeights = given::kHasRowWeights;

using ReplySlots = Slots<kReplyBytes, kRowForEachExpert ? kMostReplyRows : 1>;

// The row for choice k, which is row number `index` in the reply that `rank` has put in `slot`.
__device__ inline char* row_for_choice(char* slot, int rank, int k, int index) {
  if (!kSharesMailboxes) return slot + i64(index) * kReplyBytes;
  index = kMostReplyRows == 1 ? 0 : u32(k) / kLinks;
  // From the token's slot on link `rank` to the same slot on link `k % kLinks`.
  return slot + (k - index * kLinks - rank) * kLinkBytes + index * kReplyBytes;
}

// The sending side of a combine: the experts' rows.
struct ExpertOutputs {
  const char* y;         // [capacity, kRowBytes]
  const float* weights;  // [capacity], if kHasRowWeights.
  int capacity;
  int is_weighted;
  int leaves_own_rows;  // Rows of this rank's own tokens are not sent, but read from `y`.

  __device__ bool has(int number) const { return in_range(number, capacity); }
  __device__ const char* row(int number) const {
    return has(number) ? y + i64(number) * kRowBytes : nullptr;
  }
};

// Rows go home one by one: the rank layout's one for each token, or one for each expert.
template <class Team>
struct CopyRows : TermTable<Team> {
  using Copy = typename Select<kRepliesAreFp8, CopyAsFp8<4>, RowCopy<Team, kRowBytes>>::Type;
  static constexpr bool kUsesTma = Copy::kUsesTma;

  struct Shared {
    typename Copy::Shared copy;
    typename TermTable<Team>::Shared terms;
  };

  Copy copy;
  const ExpertOutputs& outputs;
  int self;

  __device__ CopyRows(Shared& shared, const ExpertOutputs& outputs, int self)
      : TermTable<Team>{shared.terms}, copy(shared.copy), outputs(outputs), self(self) {}

  __device__ void fill(const Replies<Team>& replies) {
    replies.template for_each_slot<Copy::kChunks>([&](const Cell& cell, int, int, int chunk) {
      const int row = lane_id() < kTopK ? this->terms[cell.note][lane_id()].row : kNone;
      u32 terms = lanes_where(row != kNone);
#pragma unroll 1
      for (int index = 0; terms && (kSharesMailboxes || index < cell.rows);
           ++index, terms = without_first(terms)) {
        char* to = row_for_choice(cell.slot, self, first_lane(terms), index);
        if (const char* from = outputs.row(from_lane(row, first_lane(terms)))) {
          copy.start(from, chunk, true);
          copy.finish(lane_id() == 0 ? to : nullptr, chunk, false);
        } else if (chunk == 0) {
          store_zeros<kReplyBytes>(to);  // For a row that dispatch dropped.
        }
      }
    });
    copy.precede_release();
  }
};
