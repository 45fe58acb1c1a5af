// How the rows of a dispatch's result are laid out.
#pragma once

#include "common/placement.cuh"

constexpr int kBatchRows = kRanks * kMaxTokens;

struct RowLayout {
  int kind;  // kExpertLayout, kBatchedLayout or kRankLayout
  int alignment;
  int capacity;

  __device__ bool is_by_rank() const { return kind == kRankLayout; }

  // The rows from the start of an expert with so many tokens to the start of the next.
  __device__ int span_of(int tokens) const {
    if (kind == kBatchedLayout) return kBatchRows;
    return alignment == 1 ? tokens : round_up(tokens, alignment);
  }
};
