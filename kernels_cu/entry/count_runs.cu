// The first of two kernels before a longer dispatch: each block counts a run of the tokens.

#include "core/tally.cuh"

struct Params {
  Ids ids;
  int* counts;  // [blocks, kBins]
};

extern "C" __global__ void __launch_bounds__(kThreads)
    count_runs(const __grid_constant__ Params p) {
  Tally& tally = shared_memory<Tally>();
  tally.clear<Block>();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  tally.sweep<Block>(p.ids, p.ids.all().part_of_block(), [](Run) {}, [](int, i64) {});
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    p.counts[blockIdx.x * kBins + bin] = tally.total(bin);
  }
}
