// Which rank holds which expert: contiguous blocks, the first ranks one expert larger.
#pragma once

#include "core/nodes.cuh"

constexpr int kExperts = given::kExperts;  // On all ranks together.
constexpr int kTopK = given::kTopK;        // A warp holds a token's choices, one to a lane.

constexpr int kNone = -1;
constexpr int kFewestLocalExperts = kExperts / kRanks;
constexpr int kMostLocalExperts = ceil_div(kExperts, kRanks);
constexpr int kLargerRanks = kExperts % kRanks;

__device__ inline int first_expert_of(int rank) {
  return rank * kFewestLocalExperts + min(u32(rank), u32(kLargerRanks));
}

__device__ inline int experts_on(int rank) {
  return kFewestLocalExperts + in_range(rank, kLargerRanks);
}

__device__ inline Run experts_of(Run ranks) {
  return {first_expert_of(ranks.begin), first_expert_of(ranks.end)};
}

__device__ inline int rank_of(u32 expert) {
  if (kLargerRanks > 0 && expert < first_expert_of(kLargerRanks)) {
    return expert / (kFewestLocalExperts + 1);
  }
  return (expert - kLargerRanks) / kFewestLocalExperts;
}
