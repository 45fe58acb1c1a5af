// The arithmetic of both combine kernels: a float32 sum of weighted rows, one piece at a time.
#pragma once

#include "common/elements.cuh"
#include "common/piece.cuh"

// A lane holds kSumUnits vectors of the sum, and has kSumRows rows in flight.
struct WeightedSum {
  using RowPiece = Piece<kRowBytes, kSumUnits>;
  static constexpr int kPieceBytes = RowPiece::kPieceBytes;
  static constexpr int kPerRow = RowPiece::kPerRow;

  int index;
  float sum[kSumUnits][kVectorChannels] = {};

  __device__ explicit WeightedSum(int index) : index(index) {}

  // Each lane names a row, or null. They are added in lane order, which fixes the result's bits.
  __device__ void add(const char* row, float weight) {
    for (u32 lanes = lanes_where(row != nullptr); lanes;) {
      RowPiece pieces[kSumRows];
      u32 loading = lanes;
#pragma unroll
      for (int i = 0; i < kSumRows; ++i, loading = without_first(loading)) {
        if (loading) pieces[i].load<kEvictsLoads>(from_lane(row, first_lane(loading)), index);
      }
#pragma unroll
      for (int i = 0; i < kSumRows; ++i, lanes = without_first(lanes)) {
        if (lanes) add(pieces[i], kWeighted ? from_lane(weight, first_lane(lanes)) : 1.0f);
      }
    }
  }

  __device__ void add_row(const char* row) {
    RowPiece piece;
    piece.load<kEvictsLoads>(row, index);
    add(piece, 1.0f);
  }

  __device__ void store(char* row) const {
    RowPiece rounded;
#pragma unroll
    for (int unit = 0; unit < kSumUnits; ++unit) rounded.units[unit] = to_vector(sum[unit]);
    rounded.store<kEvictsStores>(row, index);
  }

 private:
  __device__ void add(const RowPiece& piece, float weight) {
#pragma unroll
    for (int unit = 0; unit < kSumUnits; ++unit) {
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i) {
        sum[unit][i] = fmaf(weight, channel_of(piece.units[unit], i), sum[unit][i]);
      }
    }
  }
};
