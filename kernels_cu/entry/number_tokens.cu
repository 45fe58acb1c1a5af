// The second of two kernels before a longer dispatch: each block goes on from the counts of the
// runs before its own, and writes its tokens' choices and places into the handle.

#include "stages/numbering.cuh"

struct Params {
  Endpoint self;
  Routing routing;
  const int* counts;  // [blocks, kBins], from count_runs.
  Handle handle;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    number_tokens(const __grid_constant__ Params p) {
  Tally& tally = shared_memory<Tally>();
  tally.clear<Block>();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const bool is_last = blockIdx.x == gridDim.x - 1;
#pragma unroll 1
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    int count = 0;
#pragma unroll 16
    for (int run = 0; run < blockIdx.x; ++run) count += p.counts[run * kBins + bin];
    tally.before[bin] = count;
    if (is_last) p.handle->totals[bin] = count + p.counts[blockIdx.x * kBins + bin];
  }
  const Ids& ids = p.routing.ids;
  const auto record = [&](Run tokens) {
    for (u32 index = threadIdx.x; index < tokens.size() * kTopK; index += kThreads) {
      const int entry = tokens.begin * kTopK + index;
      Numbered::from(tally, index / kTopK, index % kTopK, p.routing.weight(entry))
          .record(p.handle, entry);
    }
  };
  tally.sweep<Block>(ids, ids.all().part_of_block(), record,
                     [&](int, i64 id) { report_bad_input(p.self, kBadExpert, id); });
  if (is_last && threadIdx.x == 0) record_count(p.self, ids, p.handle);
}
