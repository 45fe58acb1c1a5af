// Tensor cores, and the background copies that feed them.
#pragma once

#include "arch/memory.cuh"

namespace ptx {

// If it `is_wanted`, copies one vector to shared memory in the background: zeros unless `from` is
// `valid`. The condition is in here so that the compiler shares the addresses' work among copies.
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
