// Memory ordering, barriers, launches and time. docs/protocol.md says what pairs with what.
#pragma once

#include "arch/types.cuh"

namespace ptx {

__device__ inline u64 load_acquire_system(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline void store_release_system(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// For a word that guards no data.
__device__ inline u64 load_relaxed_system(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Among the blocks of one GPU. Returns the old count.
__device__ inline u32 add_acquire_release(u32* counter, u32 amount) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(amount)
               : "memory");
  return old;
}

// The whole warp calls this. The shuffle tells the compiler that all lanes have the same number, so
// that a branch on it keeps the warp together.
__device__ inline u32 warp_in_block() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// All warps come to the same call.
template <int kBarrier, int kCount>
__device__ inline void sync_named_barrier() {
  __syncwarp();
  asm volatile("barrier.sync.aligned %0, %1;" ::"n"(kBarrier), "n"(kCount) : "memory");
}

// These two are for a barrier that warps come to from several places.
template <int kBarrier, int kCount>
__device__ inline void arrive_at_barrier() {
  __syncwarp();
  asm volatile("barrier.arrive %0, %1;" ::"n"(kBarrier), "n"(kCount) : "memory");
}

template <int kBarrier, int kCount>
__device__ inline void await_barrier() {
  __syncwarp();
  asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "n"(kCount) : "memory");
}

// From sm_90 on a kernel is launched while the one before it still runs, which hides the launch.
// Until this returns, it must not write to global memory, and what it reads there is only a guess.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A wait looks this often, some 50 microseconds, before it asks whether it is in vain.
constexpr int kQuickLooks = 200;

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline void sleep(u32 duration_ns) {
  asm volatile("nanosleep.u32 %0;" ::"r"(duration_ns));
}

}  // namespace ptx
