// Barriers in shared memory, at which a thread can arrive without waiting. One goes through phases,
// and each ends when so many arrivals have come.
#pragma once

#include "arch/memory.cuh"

namespace ptx {

// A barrier of the block must follow.
__device__ inline void init_mbarrier(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

__device__ inline void arrive(u64* barrier) {
  asm volatile(
      "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier))
      : "memory");
}

// Arrives in the background, when this thread's start_copy calls so far are complete.
__device__ inline void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Waits for the end of the latest phase with that parity. On a new barrier, phase 1 counts as
// ended.
__device__ inline void await_phase(u64* barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define LOOK "try_wait"
#else
#define LOOK "test_wait"
#endif
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier." LOOK
      ".parity.shared.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
#undef LOOK
}

// As await_phase if it returns true, but it never waits.
__device__ inline bool has_phase_ended(u64* barrier, u32 parity) {
  u32 has_ended;
  asm volatile(
      "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
      "selp.u32 %0, 1, 0, done; }"
      : "=r"(has_ended)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return has_ended;
}

}  // namespace ptx
