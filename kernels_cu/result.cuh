// The arrays of a Dispatched, and how all but the payload gets into them.
#pragma once

#include "endpoint.cuh"
#include "piece.cuh"
#include "row_map.cuh"

struct Result {
  char* x;  // [capacity, kPayloadBytes]
  char* scales;
  int* counts;
  int* offsets;  // Not in the rank layout.
  int* num_rows;
  int* source;
  int* topk_idx;        // Only in the rank layout.
  float* topk_weights;  // [capacity, kTopK] in the rank layout, else [capacity].
  RowLayout layout;
  int scale_column_stride;  // 0 if the scales are row-major.
};

// Scales are stored word by word, since a column-major result scatters them.
using ScaleWord = Unit<kResultScaleBytes % 4 == 0 ? 4 : 1>;
constexpr int kScaleWords = kResultScaleBytes / sizeof(ScaleWord);

__device__ inline ScaleWord load_scale_word(const char* scales, int word) {
  if constexpr (!kPackScales) return reinterpret_cast<const ScaleWord*>(scales)[word];
  // UE8M0 is the exponent field of a power of two.
  ScaleWord packed{};
#pragma unroll
  for (int i = 0; i < int(sizeof(ScaleWord)); ++i) {
    const int scale = 4 * word + i;
    if (4 * scale < kScaleBytes) packed.byte[i] = reinterpret_cast<const u32*>(scales)[scale] >> 23;
  }
  return packed;
}

__device__ inline ScaleWord& scale_word_in(const Result& out, int row, int word) {
  auto* words = reinterpret_cast<ScaleWord*>(out.scales);
  if (out.scale_column_stride == 0) return words[i64(row) * kScaleWords + word];
  // In the batched layout each expert has a matrix of its own.
  const int batch = out.layout.kind == kBatchedLayout ? row / kBatchRows : 0;
  const i64 column = i64(batch) * kScaleWords + word;
  return words[column * out.scale_column_stride + (row - batch * kBatchRows)];
}

__device__ inline int rows_needed(const Result& out, const RowMap& map) {
  return out.layout.kind == kRankLayout ? map.num_arrivals() : map.end_row;
}

// One warp writes the counts. They describe the rows that fitted, so that a reader stays in bounds.
__device__ inline void write_counts(const Result& out, const RowMap& map, int local_experts) {
  const int capacity = out.layout.capacity;
  const bool by_rank = out.layout.kind == kRankLayout;
  int rows = 0;
  for (int expert = lane_id(); expert < local_experts; expert += kLanes) {
    const int begin = by_rank ? map.begin_of(expert) : min(map.begin_of(expert), capacity);
    const int end = by_rank ? map.end_of(expert) : min(map.end_of(expert), capacity);
    out.counts[expert] = end - begin;
    if (!by_rank) out.offsets[expert] = begin;
    rows += end - begin;
  }
  rows = __reduce_add_sync(kWholeWarp, rows);
  if (lane_id() != 0) return;
  *out.num_rows = by_rank ? min(map.num_arrivals(), capacity) : rows;
  if (!by_rank) out.offsets[local_experts] = min(map.end_row, capacity);
}

// The whole grid labels the rows that hold no token.
__device__ inline void label_unused_rows(const Result& out, const RowMap& map) {
  // From the far end of the grid, where warps have the least to do.
  const int thread = (grid_warps() - 1 - grid_warp_id()) * kLanes + lane_id();
  const int threads = grid_warps() * kLanes;
  const int capacity = out.layout.capacity;
  if (out.layout.kind != kRankLayout) {
    for (int row = thread; row < capacity; row += threads) {
      if (map.holds_token(row)) continue;
      out.source[row] = kNone;
      out.topk_weights[row] = 0;
    }
    return;
  }
  for (int row = map.num_arrivals() + thread; row < capacity; row += threads) {
    out.source[row] = kNone;
  }
  const i64 entries = i64(capacity) * kTopK;
  for (i64 entry = i64(map.num_arrivals()) * kTopK + thread; entry < entries; entry += threads) {
    out.topk_idx[entry] = kNone;
    out.topk_weights[entry] = 0;
  }
}

// The whole grid zeroes the rows that alignment leaves between experts.
__device__ inline void zero_padding(const Result& out, const RowMap& map, int local_experts) {
  using Zeros = Piece<kPayloadBytes, 1>;
  const int most = out.layout.alignment - 1;
  for (int gap = grid_warp_id(); gap < local_experts * most; gap += grid_warps()) {
    const int expert = gap / most;
    const int row = map.end_of(expert) + gap % most;
    if (row >= min(round_up(map.end_of(expert), out.layout.alignment), out.layout.capacity))
      continue;
    for (int index = 0; index < Zeros::kPerRow; ++index) {
      Zeros{}.store(out.x + i64(row) * kPayloadBytes, index);
    }
    for (int word = lane_id(); word < kScaleWords; word += kLanes)
      scale_word_in(out, row, word) = {};
  }
}
