// Tensor cores.
#pragma once

#include "arch/memory.cuh"

namespace ptx {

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
