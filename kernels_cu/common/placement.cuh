// Which rank holds which expert: contiguous blocks, the first ranks one expert larger.
#pragma once

#include "common/basics.cuh"

constexpr int kNone = -1;
constexpr int kFewestLocalExperts = kExperts / kRanks;
constexpr int kLargerRanks = kExperts % kRanks;

__device__ inline int first_expert_of(int rank) {
  return rank * kFewestLocalExperts + min(rank, kLargerRanks);
}

__device__ inline int experts_on(int rank) { return kFewestLocalExperts + (rank < kLargerRanks); }

__device__ inline int rank_of(u32 expert) {
  if (kLargerRanks > 0 && expert < first_expert_of(kLargerRanks)) {
    return expert / (kFewestLocalExperts + 1);
  }
  return (expert - kLargerRanks) / kFewestLocalExperts;
}
