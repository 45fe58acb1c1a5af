// Before a large dispatch: each block counts the runs of tokens that it will send. Without this a
// block of the send reads all ids up to its own, which is quicker only for a few hundred tokens.

#include "common/ptx.cuh"
#include "common/tally.cuh"

struct Params {
  Ids ids;
  RunCounts counted;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    count_runs(const __grid_constant__ Params p) {
  __shared__ Tally tally;
  tally.clear();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  for (int run = blockIdx.x, wave = 0; run < p.counted.runs; run += gridDim.x, ++wave) {
    if (wave > 0) tally.clear();
    tally.count(p.ids, p.ids.all().part(wave, kWaveTokens).part_of_block());
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      p.counted.counts[run * kBins + bin] = tally.total(bin);
    }
  }
}
