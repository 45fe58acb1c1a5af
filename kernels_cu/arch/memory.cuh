// Loads and stores of rows, and hints to the L2 cache.
#pragma once

#include "arch/types.cuh"

namespace ptx {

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

// The compiler does not move these down to their first use.
__device__ inline int load_early(const int* address) {
  int value;
  asm volatile("ld.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline u64 load_early(const u64* address) {
  u64 value;
  asm volatile("ld.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// The compiler then adds offsets to this very address, and does not work it out anew for each.
template <class T>
__device__ inline T* as_base(T* address) {
  asm("" : "+l"(address));
  return address;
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

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// The whole warp calls this. The shuffle keeps the address in a register: otherwise each use reads
// a slow special register again.
__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
}

}  // namespace ptx
