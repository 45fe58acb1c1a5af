// Replies that are sums: a token's rows of `y` are added with their weights, and one row goes home.
// This is a Maker for SendReplies.
//
// A job's terms form one list with no gaps. A group of warps goes through its part of that side by
// side, each warp with one piece of every row. So all have the same work, however many rows each
// token has.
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

  // One reply. Its terms run from the `end` of the one before it to its own.
  struct alignas(4) ListedSum {
    u16 cell;
    u16 end;
  };

  struct Shared {
    typename Queue::Stages stages[kGroups * kGroupWarps];
    Term terms[Replies<Team>::kCells * kTopK];
    ListedSum sums[Replies<Team>::kCells];
    // The counts of sums (upper 16 bits) and of terms (lower 16). One atomic takes places in both
    // lists, so they are in the same order.
    u32 listed;
  };

  // From the far end of the team, since its first warp finds the slots.
  __device__ SumRows(Shared& shared, const ExpertOutputs& outputs, int)
      : shared_(shared),
        outputs_(outputs),
        warp_(Team::kWarps - 1 - Team::warp()),
        queue_{shared.stages[has_work() ? warp_ : 0]} {
    forget();
    Team::sync();
  }

  __device__ void forget() const {
    if (Team::thread() == Team::kThreads - 1) shared_.listed = 0;
  }

  __device__ void note(int cell, Term (&terms)[kTopK]) const {
    u32 count = 0;
#pragma unroll
    for (int k = 0; k < kTopK; ++k) {
      if (!outputs_.has(terms[k].row)) continue;
      ++count;
      if constexpr (kHasRowWeights) terms[k].weight = outputs_.weights[terms[k].row];
    }
    if (count == 0) return;
    const u32 before = atomicAdd(&shared_.listed, 1 << 16 | count);
    u32 next = u16(before);
    shared_.sums[before >> 16] = {u16(cell), u16(next + count)};
#pragma unroll
    for (int k = 0; k < kTopK; ++k) {
      if (outputs_.has(terms[k].row)) shared_.terms[next++] = terms[k];
    }
  }

  __device__ void start() {
    if (!has_work()) return;
    const u32 listed = shared_.listed, sums = listed >> 16, group = warp_ / kGroupWarps;
    if constexpr (kGroups == 1) {
      sums_ = {0, int(sums)};
      terms_ = {0, u16(listed)};
    } else {
      sums_ = {int(sums * group / kGroups), int(sums * (group + 1) / kGroups)};
      terms_ = {terms_before(sums_.begin), terms_before(sums_.end)};
    }
    request_first(first_piece());
  }

  __device__ void fill(const Replies<Team>& replies) const {
    forget();
    if (!has_work()) return;
#pragma unroll 1
    for (int piece = first_piece();; request_first(piece)) {
      sum_up(replies, piece);
      piece += kGroupWarps;
      if (kGroupWarps == Sum::kPerRow || piece >= Sum::kPerRow) return;
    }
  }

 private:
  __device__ bool has_work() const { return warp_ < kGroups * kGroupWarps; }
  __device__ int first_piece() const { return kGroups == 1 ? warp_ : warp_ % kGroupWarps; }
  __device__ int terms_before(int sum) const { return sum > 0 ? shared_.sums[sum - 1].end : 0; }

  __device__ const char* row_of(int term) const {
    return outputs_.y + u64(term < terms_.end ? u32(shared_.terms[term].row) : 0) * kRowBytes;
  }

  __device__ void request_first(int piece) const {
    const char* rows[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) rows[i] = row_of(terms_.begin + i);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) queue_.request(i, rows[i], piece, i < terms_.size());
  }

  __device__ void sum_up(const Replies<Team>& replies, int piece) const {
    int term = terms_.begin;
#pragma unroll 1
    for (int index = sums_.begin; index < sums_.end; ++index) {
      const ListedSum listed = shared_.sums[index];
      char* slot = replies.cells[listed.cell].slot;
      Sum sum(piece);
#pragma unroll 1
      do {
        const float weight = outputs_.is_weighted ? shared_.terms[term].weight : 1.0f;
        const char* later = row_of(term + kDepth);
        sum.add(queue_.take(term - terms_.begin), weight);
        queue_.request(term - terms_.begin, later, piece, term + kDepth < terms_.end);
      } while (++term < listed.end);
      if (slot) sum.store_reply(slot);
    }
  }

  Shared& shared_;
  const ExpertOutputs& outputs_;
  const u32 warp_;
  const Queue queue_;
  Run sums_ = {};  // This warp's group's, in the list.
  Run terms_ = {};
};
