// Copies to shared memory that a thread starts, and that run in the background. None has a
// cache policy: with one, NVRTC 12.8 to 13.3 can emit an instruction with unset registers.
#pragma once

#include "arch/memory.cuh"

namespace ptx {

// If it `is_wanted`, copies one vector: zeros unless `from` is `valid`. The condition is in here so
// that the compiler shares the addresses' work among copies.
__device__ inline void start_copy(Vector* to, const void* from, bool valid, bool is_wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }" ::"r"(shared_address(to)),
      "l"(from), "r"(valid ? 16 : 0), "r"(u32(is_wanted))
      : "memory");
}

__device__ inline void start_word_copy(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The thread's copies since the last call are one group, even if there are none.
__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatestLeft>
__device__ inline void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatestLeft) : "memory");
}

}  // namespace ptx
