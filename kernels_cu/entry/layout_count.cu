// get_dispatch_layout. A block takes a run of tokens, so that every id is read once.

#include "core/tally.cuh"

struct Params {
  Ids ids;
  int* counts;        // [kBins + kNodes]: experts, ranks, nodes. Zero beforehand.
  u8* token_in_rank;  // [rows, kRanks]
};

static_assert(kNodes <= kThreads);

__device__ int tokens_on_node(const Tally& tally, int node) {
  const int end = min((node + 1) * kRanksPerNode, kRanks);
  int tokens = 0;
  for (int word = 0; word < Tally::kWords; ++word) {
    u32 marks = 0;
    for (int rank = node * kRanksPerNode; rank < end; ++rank)
      marks |= tally.marks[word][bin_of_rank(rank)];
    tokens += __popc(marks);
  }
  return tokens;
}

// For an expert to count each time that a token names it. Repeats are rare, so they go straight to
// the counts.
__device__ void count_repeats(const Tally& tally, int tokens, int* counts) {
  for (int entry = threadIdx.x; entry < tokens * kTopK; entry += kThreads) {
    const int expert = tally.experts[entry];
    bool is_repeat = false;
    for (int earlier = entry - entry % kTopK; earlier < entry && expert != kNone; ++earlier)
      is_repeat |= tally.experts[earlier] == expert;
    if (is_repeat) atomicAdd(&counts[expert], 1);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    layout_count(const __grid_constant__ Params p) {
  Tally& tally = shared_memory<Tally>();
  tally.clear<Block>();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const int node = kThreads - 1 - threadIdx.x;
  int node_tokens = 0;
  const auto visit = [&](Run window) {
    u8* in_rank = p.token_in_rank + i64(window.begin) * kRanks;
    for (u32 i = threadIdx.x; i < (window.end - window.begin) * kRanks; i += kThreads) {
      const u32 token = i / kRanks;
      in_rank[i] = tally.marks[token / 32][bin_of_rank(i % kRanks)] >> token % 32 & 1;
    }
    if (given::kCountsRepeats) count_repeats(tally, window.size(), p.counts);
    if (node < kNodes) node_tokens += tokens_on_node(tally, node);
  };
  tally.sweep<Block>(p.ids, p.ids.all().part_of_block(), visit, [](int, i64) {});

  // Integer sums, so their order does not matter.
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (const int tokens = tally.total(bin)) atomicAdd(&p.counts[bin], tokens);
  }
  if (node_tokens) atomicAdd(&p.counts[kBins + node], node_tokens);
}
