// Zeroes the counts that a later kernel adds to. Unlike a memset, it lets that one start early.

#include "core/team.cuh"

struct Params {
  int* counts;
  int size;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    clear_counts(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  for (int i = threadIdx.x; i < p.size; i += kThreads) p.counts[i] = 0;
}
