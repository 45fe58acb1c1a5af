// Moves the time that calls have waited for each peer from the statistics to a caller's array.

#include "core/team.cuh"

struct Params {
  u64* wait_ns;  // [ranks]
  i64* cycles;   // [ranks], which is added to. If it is null, the time is dropped.
  int ranks;
  int kilohertz;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    take_waits(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  const int peer = threadIdx.x;
  if (peer >= p.ranks) return;
  if (p.cycles) p.cycles[peer] += p.wait_ns[peer] * p.kilohertz / 1'000'000;
  p.wait_ns[peer] = 0;
}
