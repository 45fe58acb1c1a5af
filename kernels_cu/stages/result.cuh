// The arrays of a Dispatched, and the parts of them that no token fills.
#pragma once

#include "core/row_copy.cuh"
#include "stages/row_map.cuh"

constexpr int kResultScaleBytes = given::kResultScaleBytes;
constexpr bool kPackScales = given::kPackScales;  // They travel as float32, and end as UE8M0.

// Scales are stored word by word, since a column-major result scatters them.
using ScaleWord = Select<kResultScaleBytes % 4 == 0, u32, u8>::Type;
constexpr int kScaleWords = kResultScaleBytes / sizeof(ScaleWord);

struct Result {
  char* x;  // [capacity, kPayloadBytes]
  char* scales;
  int* counts;
  int* offsets;  // This array and all that follow may be null.
  int* num_rows;
  int* source;
  int* source_counts;
  void* topk_idx;       // [capacity, columns], only in the rank layout.
  float* topk_weights;  // The same there, and else [capacity].
  RowLayout layout;
  Columns columns;
  int ids_are_wide;         // int64, not int32.
  int source_stride;        // A row's source is `rank * source_stride + token`.
  int scale_column_stride;  // 0 if the scales are row-major.
  int scales_are_tiled;     // For NVFP4's GEMMs: see ScaleMatrix.

  __device__ void set_source(int row, int value) const {
    if (source) source[row] = value;
  }
  __device__ void set_weight(i64 entry, float weight) const {
    if (topk_weights) topk_weights[entry] = weight;
  }
  __device__ void set_choice(i64 entry, int expert, float weight) const {
    set_weight(entry, weight);
    if (topk_idx && ids_are_wide) static_cast<i64*>(topk_idx)[entry] = expert;
    if (topk_idx && !ids_are_wide) static_cast<int*>(topk_idx)[entry] = expert;
  }
};

// The result's scales: by row, by column, or in tiles of 128 rows and one word.
struct ScaleMatrix {
  __device__ explicit ScaleMatrix(const Result& out)
      : out_(out),
        row_stride_(out.scale_column_stride ? 1 : kScaleWords),
        word_stride_(max(out.scale_column_stride, 1)),
        batch_gap_(out.scale_column_stride && out.layout.kind == kBatchedLayout
                       ? i64(word_stride_) * kScaleWords - out.layout.batch_rows
                       : 0) {}

  __device__ ScaleWord& at(u32 row, u32 word) const {
    ScaleWord* first = reinterpret_cast<ScaleWord*>(out_.scales);
    const u32 batch = out_.layout.batch_of(row);
    if (given::kIsNvfp4 && out_.scales_are_tiled) return first[tiled(batch, row, word)];
    return first[u64(word) * word_stride_ + u64(row) * row_stride_ + batch * batch_gap_];
  }

 private:
  // Each expert has whole tiles. In a tile, the rows that are 32 apart lie side by side.
  __device__ u64 tiled(u32 batch, u32 row, u32 word) const {
    constexpr int kTileRows = 128;
    const int batch_rows = out_.layout.batch_rows;
    row += batch * (round_up(batch_rows, kTileRows) - batch_rows);
    return (u64(row / kTileRows) * kScaleWords + word) * kTileRows + row % 32 * 4 + row / 32 % 4;
  }

  const Result& out_;
  u32 row_stride_;
  u32 word_stride_;
  u64 batch_gap_;  // In the batched layout each expert has a column-major matrix of its own.
};

__device__ inline ScaleWord load_scale_word(const char* scales, int word) {
  if constexpr (!kPackScales) return reinterpret_cast<const ScaleWord*>(scales)[word];
  // UE8M0 is the exponent field of a power of two.
  u32 packed = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int scale = 4 * word + i;
    if (4 * scale < kScaleBytes)
      packed |= reinterpret_cast<const u32*>(scales)[scale] >> 23 << 8 * i;
  }
  return packed;
}

// A warp takes a token to its rows in so many parts, each with a share of the payload and of the
// scales.
using PayloadPiece = VectorCopy<kPayloadBytes>::Chunk;
constexpr int kRowParts = larger(PayloadPiece::kPerRow, ceil_div(kScaleWords, 2 * kLanes));

struct RowPart {
  int index;
  PayloadPiece payload = {};
  ScaleWord scales[larger(ceil_div(kScaleWords, kRowParts* kLanes), 1)] = {};

  __device__ void load_payload(const char* row) {
    if (has_payload()) payload.load(row, index);
  }
  __device__ void load_scales(const char* from) {
    for_each_word([&](int i, int word) { scales[i] = load_scale_word(from, word); });
  }

  __device__ void store_payload(const Result& out, u32 row) const {
    if (has_payload()) payload.store<true>(out.x + u64(row) * kPayloadBytes, index);
  }
  __device__ void store_scales(const ScaleMatrix& to, int row) const {
    for_each_word([&](int i, int word) { to.at(row, word) = scales[i]; });
  }

 private:
  __device__ bool has_payload() const {
    return kRowParts == PayloadPiece::kPerRow || index < PayloadPiece::kPerRow;
  }

  template <class Visit>
  __device__ void for_each_word(Visit visit) const {
#pragma unroll
    for (int i = 0; i * kRowParts * kLanes < kScaleWords; ++i) {
      const int word = (i * kRowParts + index) * kLanes + lane_id();
      if (word < kScaleWords) visit(i, word);
    }
  }
};

// One warp writes the counts. They describe the rows that fitted, so that a reader stays in bounds.
__device__ inline void write_counts(const Result& out, const RowMap& map, int local_experts) {
  const int capacity = out.layout.capacity;
  const bool by_rank = out.layout.is_by_rank();
  int rows = 0;
#pragma unroll 1
  for (int expert = lane_id(); expert < local_experts; expert += kLanes) {
    const int begin = by_rank ? map.begin_of(expert) : min(map.begin_of(expert), capacity);
    const int end = by_rank ? map.end_of(expert) : min(map.end_of(expert), capacity);
    out.counts[expert] = end - begin;
    if (out.offsets) out.offsets[expert] = begin;
    rows += end - begin;
  }
  rows = __reduce_add_sync(kWholeWarp, rows);
  if (lane_id() != 0) return;
  if (out.num_rows) *out.num_rows = by_rank ? min(map.num_arrivals(), capacity) : rows;
  if (out.offsets) out.offsets[local_experts] = min(map.end_row, capacity);
}

// All blocks' teams label the rows that hold no token.
template <class Team>
__device__ inline void label_unused_rows(const Result& out, const RowMap& map) {
  const bool by_rank = out.layout.is_by_rank();
  const int first = by_rank ? map.num_arrivals() : 0;
#pragma unroll 1
  for (int row = first + Team::spare_thread(); row < out.layout.capacity;
       row += Team::grid_threads()) {
    if (!by_rank && map.holds_token(out.layout, row)) continue;
    out.set_source(row, kNone);
    if (!by_rank) out.set_weight(row, 0);
  }
  if (!by_rank) return;
  const i64 entries = i64(out.layout.capacity) * out.columns.count();
#pragma unroll 1
  for (i64 entry = i64(first) * out.columns.count() + Team::spare_thread(); entry < entries;
       entry += Team::grid_threads()) {
    out.set_choice(entry, kNone, 0);
  }
}

// The whole warp calls this.
__device__ inline void zero_row(const Result& out, int row) {
  store_zeros<kPayloadBytes>(out.x + i64(row) * kPayloadBytes);
  for_each_lane<kScaleWords>(kScaleWords, [&](int word) { ScaleMatrix(out).at(row, word) = 0; });
}

// All blocks' teams zero every row that holds no token.
template <class Team>
__device__ inline void zero_unused_rows(const Result& out, const RowMap& map) {
  const bool by_rank = out.layout.is_by_rank();
  const int first = by_rank ? map.num_arrivals() : 0;
#pragma unroll 1
  for (int row = first + Team::spare_warp(); row < out.layout.capacity; row += Team::grid_warps()) {
    if (by_rank || !map.holds_token(out.layout, row)) zero_row(out, row);
  }
}

// All blocks' teams zero the rows that alignment leaves between experts.
template <class Team>
__device__ inline void zero_padding(const Result& out, const RowMap& map, int local_experts) {
  const int most = out.layout.alignment - 1;
#pragma unroll 1
  for (int gap = Team::spare_warp(); gap < local_experts * most; gap += Team::grid_warps()) {
    const int end = map.end_of(gap / most);
    const int row = end + gap % most;
    if (row < min(round_up(end, out.layout.alignment), out.layout.capacity)) zero_row(out, row);
  }
}

// One team empties the rows that a source was to fill, since it was lost before all had come.
template <class Team>
__device__ inline void void_rows(const Result& out, const RowMap& map, int source) {
  const bool by_rank = out.layout.is_by_rank();
#pragma unroll 1
  for (int expert = 0; expert < (by_rank ? 1 : kMostLocalExperts); ++expert) {
    const Run rows = by_rank ? Run{map.first_arrival[source], map.first_arrival[source + 1]}
                             : map.rows_of(expert, source);
#pragma unroll 1
    for (int row = rows.begin + Team::warp(); row < min(rows.end, out.layout.capacity);
         row += Team::kWarps) {
      zero_row(out, row);
      const int columns = by_rank ? out.columns.count() : 1;
      if (lane_id() >= columns) continue;
      out.set_source(row, kNone);
      out.set_choice(i64(row) * columns + lane_id(), kNone, 0);
    }
  }
}
