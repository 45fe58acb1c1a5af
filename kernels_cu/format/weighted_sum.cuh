// The arithmetic of combine: a float32 sum of weighted rows, one piece at a time.
#pragma once

#include "core/piece.cuh"
#include "core/placement.cuh"
#include "format/elements.cuh"

constexpr int kRowBytes = given::kHidden * kElementBytes;

// A lane holds kSumUnits vectors of the sum. It loads up to kSumRows rows at once.
template <int kSumUnits, int kSumRows = 1>
struct WeightedSum {
  using RowPiece = Piece<kRowBytes, kSumUnits>;
  static constexpr int kPieceBytes = RowPiece::kPieceBytes;
  static constexpr int kPerRow = RowPiece::kPerRow;

  int index;
  float sum[kSumUnits][kVectorChannels] = {};

  __device__ explicit WeightedSum(int index) : index(index) {}

  __device__ void add(const RowPiece& piece, float weight) {
#pragma unroll
    for (int unit = 0; unit < kSumUnits; ++unit) {
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i) {
        sum[unit][i] = fmaf(weight, channel_of(piece.units[unit], i), sum[unit][i]);
      }
    }
  }

  // Each of the first kTopK lanes names a row, or null. They are added in lane order, which fixes
  // the result's bits.
  template <bool kEvictFirst>
  __device__ void add(const char* row, float weight) {
    constexpr bool kHoldsAll = kSumRows >= kTopK;
    constexpr int kRows = smaller(kSumRows, kTopK);
    u32 left = kHoldsAll ? 0 : lanes_where(row != nullptr);
#pragma unroll 1
    do {
      // Left unset, those that may not be loaded would hold their registers all through the kernel.
      RowPiece pieces[kRows] = {};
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
        if (is_there[i]) add(pieces[i], factor);
      }
    } while (left);
  }

  __device__ void add_row(const char* row) {
    RowPiece piece;
    piece.template load<true>(row, index);
    add(piece, 1.0f);
  }

  template <bool kEvictFirst>
  __device__ void store(char* row) const {
    RowPiece rounded;
#pragma unroll
    for (int unit = 0; unit < kSumUnits; ++unit) rounded.units[unit] = to_vector(sum[unit]);
    rounded.template store<kEvictFirst>(row, index);
  }

  // To and from a row of float32, for a sum that a later kernel finishes.
  __device__ void save(float* row) {
    for_each_channel([&](float& channel, int at) { row[at] = channel; });
  }
  __device__ void restore(const float* row) {
    for_each_channel([&](float& channel, int at) { channel = row[at]; });
  }

 private:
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
