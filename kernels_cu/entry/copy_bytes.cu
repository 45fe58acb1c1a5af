// Keeps what a later launch of the same call will need. From 16 bytes on, both addresses are
// multiples of 16.

#include "core/team.cuh"

struct Params {
  char* to;
  const char* from;
  i64 bytes;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    copy_bytes(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  const i64 vectors = p.bytes / sizeof(Vector);
  const int thread = blockIdx.x * kThreads + threadIdx.x;
#pragma unroll 4
  for (i64 i = thread; i < vectors; i += Block::grid_threads()) {
    reinterpret_cast<Vector*>(p.to)[i] = reinterpret_cast<const Vector*>(p.from)[i];
  }
  if (const i64 byte = vectors * sizeof(Vector) + thread; byte < p.bytes) p.to[byte] = p.from[byte];
}
