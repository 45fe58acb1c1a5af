// Turns expert ids into slots. A thread takes one id.

#include "core/team.cuh"
#include "stages/replicas.cuh"

struct Params {
  Replicas replicas;
  const void* ids;  // [rows, top_k]
  int* out;
  int are_wide;  // int64, not int32.
  int rows;
  int top_k;
  int num_experts;
  int num_slots;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    assign_slots(const __grid_constant__ Params p) {
  const int entry = blockIdx.x * kThreads + threadIdx.x;
  Block::prefetch(p.replicas.of_expert, p.num_experts * sizeof(u32));
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  if (entry >= p.rows * p.top_k) return;
  const i64 id =
      p.are_wide ? static_cast<const i64*>(p.ids)[entry] : static_cast<const int*>(p.ids)[entry];
  if (u64(id) < u64(p.num_experts)) {
    p.out[entry] = p.replicas.assign(id, entry / p.top_k);
  } else {
    // What names no expert must name no slot, so that the dispatch reports it.
    const int narrow = id == int(id) ? id : 0x7fffffff;
    p.out[entry] = narrow < 0 ? narrow : max(narrow, p.num_slots);
  }
}
