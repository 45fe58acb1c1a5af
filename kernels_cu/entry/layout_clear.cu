// Zeroes the counts that layout_count adds to. Unlike a memset, a kernel lets that one start early.

#include "core/team.cuh"

struct Params {
  int* counts;
  int size;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    layout_clear(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  for (int i = threadIdx.x; i < p.size; i += kThreads) p.counts[i] = 0;
}
