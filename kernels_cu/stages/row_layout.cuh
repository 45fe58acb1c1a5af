// How the rows of a dispatch's result are laid out.
#pragma once

#include "core/placement.cuh"
#include "protocol/link.cuh"

// The indexed layout is for a GEMM that gathers. Its rows are the expert layout's, but they hold
// nothing: each token lies in `x` once, as in the rank layout, and `source` says where.
enum LayoutKind { kExpertLayout = 0, kBatchedLayout = 1, kRankLayout = 2, kIndexedLayout = 3 };

struct RowLayout {
  int kind;  // A LayoutKind.
  int alignment;
  int capacity;
  int most_arrivals;     // The rows of `x` in the indexed layout.
  int batch_rows;        // Of each expert, in the batched layout.
  u32 batch_multiplier;  // With the shift it divides by batch_rows, faster than a division.
  int batch_shift;

  __device__ u32 batch_of(u32 row) const { return u64(row) * batch_multiplier >> batch_shift; }
  __device__ bool is_by_rank() const { return kind == kRankLayout; }
  __device__ bool is_indexed() const { return kind == kIndexedLayout; }

  // The rows from the start of an expert with so many tokens to the start of the next.
  __device__ int span_of(int tokens) const {
    if (alignment > 1) tokens = round_up(tokens, alignment);
    return kind == kBatchedLayout ? batch_rows : tokens;
  }
};
