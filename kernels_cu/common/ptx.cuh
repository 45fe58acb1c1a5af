// All inline PTX, and with it every difference between architectures.
#pragma once

#include "common/basics.cuh"

namespace ptx {

// ---- Ordering. flags.cuh says what pairs with what.

__device__ inline u64 load_acquire_system(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline void store_release_system(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Returns the old count. After `last` the counter wraps to 0, ready for the next launch.
__device__ inline u32 count_acquire_release(u32* counter, u32 last) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(last)
               : "memory");
  return old;
}

// From sm_90 on a kernel is launched while the one before it still runs, which hides the launch.
// It must not read or write global memory before this returns.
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

// ---- Time

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline void sleep(u32 duration_ns) {
  asm volatile("nanosleep.u32 %0;" ::"r"(duration_ns));
}

// ---- Moving rows

// With kEvictFirst, the data is the first to leave the cache again.
template <bool kEvictFirst>
__device__ inline Vector load(const Vector* address) {
  Vector v;
#define LOAD(hint)                                                                  \
  asm volatile("ld.global" hint ".v4.u32 {%0, %1, %2, %3}, [%4];"                   \
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) \
               : "l"(address)                                                       \
               : "memory")
  if constexpr (kEvictFirst) {
    LOAD(".cs");
  } else {
    LOAD("");
  }
#undef LOAD
  return v;
}

template <bool kEvictFirst>
__device__ inline void store(Vector* address, const Vector& v) {
#define STORE(hint)                                                                               \
  asm volatile("st.global" hint ".v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.word[0]), \
               "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])                                     \
               : "memory")
  if constexpr (kEvictFirst) {
    STORE(".cs");
  } else {
    STORE("");
  }
#undef STORE
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Counts as a write of any bytes to the cache line, which then need not be written back to memory.
__device__ inline void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// ---- Bulk copies, which the copy engine of sm_90 and later runs in the background. Addresses and
// sizes are multiples of 16. The engine is a "proxy" of its own in the memory model.

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

__device__ inline u64 cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// Only a hint, which older GPUs go without.
__device__ inline void prefetch_bulk(const void* address, u32 bytes, bool evict_first) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address),
               "r"(bytes), "l"(cache_policy(evict_first)));
#endif
}

// Orders this thread's bulk copies with the ordinary accesses that it has made or acquired.
__device__ inline void fence_bulk_copies() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ inline void init_bulk_barrier(u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void start_bulk_load(char* to, const char* from, u32 bytes, u64* barrier,
                                       bool evict_first) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy(evict_first))
      : "memory");
}

// `parity` is that of the number of earlier loads on this barrier.
__device__ inline void await_bulk_load(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

__device__ inline void start_bulk_store(char* to, const char* from, u32 bytes, bool evict_first) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes), "l"(cache_policy(evict_first))
      : "memory");
}

// This thread's bulk stores have read their source.
__device__ inline void await_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// This thread's bulk stores are complete.
__device__ inline void await_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// ---- Conversions. All round to nearest, ties to even; `low` lands in the low bits.

__device__ inline u32 to_bfloat16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u32 to_float16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

constexpr bool kConvertsToE4m3 = __CUDA_ARCH__ >= 890;

__device__ inline u16 to_e4m3_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// ---- Tensor cores

// Copies one vector to shared memory in the background, or zeros if `from` is not `valid`.
__device__ inline void start_copy(Vector* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
__device__ inline void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

// Loads four 8x8 matrices. Lane i names row i % 8 of matrix i / 8.
__device__ inline Vector load_matrices(const Vector* row) {
  Vector v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(shared_address(row))
               : "memory");
  return v;
}

// sum (16x8) += a (16x16) times b (16x8).
template <bool kBfloat>
__device__ inline void multiply_add(float (&sum)[4], const Vector& a, u32 b0, u32 b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (kBfloat) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

}  // namespace ptx
