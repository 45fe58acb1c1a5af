// The arithmetic of combine: a float32 sum of weighted rows, one piece at a time.
#pragma once

#include "core/placement.cuh"
#include "format/reply.cuh"

// A lane holds kSumUnits vectors of the sum. It loads up to kSumRows rows at once.
template <int kSumUnits, int kSumRows = 1>
struct WeightedSum {
  using RowPiece = PlainPiece<kSumUnits>;
  static constexpr int kPieceBytes = RowPiece::kPieceBytes;
  static constexpr int kPerRow = RowPiece::kPerRow;

  int index;
  Channels<kSumUnits> sum = {};

  __device__ explicit WeightedSum(int index) : index(index) {}

  __device__ void add(const RowPiece& piece, float weight) { piece.add_to(sum, weight); }

  // Each of the first kTopK lanes names a reply, or null. They are added in lane order, which fixes
  // the result's bits.
  template <bool kEvictFirst>
  __device__ void add_replies(const char* row, float weight) {
    constexpr bool kHoldsAll = kSumRows >= kTopK;
    constexpr int kRows = smaller(kSumRows, kTopK);
    u32 left = kHoldsAll ? 0 : lanes_where(row != nullptr);
#pragma unroll 1
    do {
      // Left unset, those that may not be loaded would hold their registers all through the kernel.
      ReplyPiece<kSumUnits> pieces[kRows] = {};
      int lanes[kRows];
      bool is_there[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i, left = without_first(left)) {
        lanes[i] = kHoldsAll ? i : first_lane(left);
        const char* from = from_lane(row, lanes[i]);
        is_there[i] = kHoldsAll ? from != nullptr : left != 0;
        if (is_there[i]) pieces[i].template load<kEvictFirst>(from, index);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float factor = from_lane(weight, lanes[i]);
        if (is_there[i]) pieces[i].add_to(sum, factor);
      }
    } while (left);
  }

  __device__ void add_row(const char* row) {
    RowPiece piece;
    piece.template load<true>(row, index);
    add(piece, 1.0f);
  }

  __device__ void store_row(char* row) const { store<RowPiece, true>(row); }
  __device__ void store_reply(char* slot) const { store<ReplyPiece<kSumUnits>, false>(slot); }

  // To and from a row of float32, for a sum that a later kernel finishes.
  __device__ void save(float* row) {
    for_each_channel([&](float& channel, int at) { row[at] = channel; });
  }
  __device__ void restore(const float* row) {
    for_each_channel([&](float& channel, int at) { channel = row[at]; });
  }

 private:
  template <class Format, bool kEvictFirst>
  __device__ void store(char* row) const {
    Format rounded;
    rounded.encode(sum, index);
    rounded.template store<kEvictFirst>(row, index);
  }

  template <class Visit>
  __device__ void for_each_channel(Visit visit) {
#pragma unroll
    for (int unit = 0; unit < kSumUnits; ++unit) {
      const int place = RowPiece::place_of(index, unit);
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i) {
        if (RowPiece::is_in_row(place)) visit(sum[unit][i], place * kVectorChannels + i);
      }
    }
  }
};
