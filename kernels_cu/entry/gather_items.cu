// A contiguous copy of an array that is strided or misaligned.

#include "core/team.cuh"

struct Params {
  char* to;
  const char* from;
  i64 extents[3];
  i64 strides[3];  // In bytes.
  int item_bytes;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    gather_items(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  const i64 items = p.extents[0] * p.extents[1] * p.extents[2];
  for (i64 item = blockIdx.x * kThreads + threadIdx.x; item < items;
       item += Block::grid_threads()) {
    const i64 row = item / p.extents[2];
    const char* from = p.from + row / p.extents[1] * p.strides[0] +
                       row % p.extents[1] * p.strides[1] + item % p.extents[2] * p.strides[2];
    for (int byte = 0; byte < p.item_bytes; ++byte) p.to[item * p.item_bytes + byte] = from[byte];
  }
}
