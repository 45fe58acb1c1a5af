// Hopper's warpgroup MMA: four warps multiply two tiles that lie in shared memory.
#pragma once

#include "arch/memory.cuh"

namespace ptx {

// The lower word of a tile's descriptor. A tile has rows of 128 bytes, with the TMA's 128-byte
// swizzle, and starts on 1024 bytes.
__device__ inline u32 tile_descriptor(const void* tile) {
  return (1 << 16) + shared_address(tile) / 16;
}

// Operands 0 to 2 are the two descriptors and whether to add. The sums follow.
#define SUMS_16                                                     \
  "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
  "%17, %18"
#define SUMS_64                                                            \
  SUMS_16                                                                  \
  ", "                                                                     \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, " \
  "%33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, " \
  "%61, %62, %63, %64, %65, %66"
#define SUMS_128                                                                         \
  SUMS_64                                                                                \
  ", "                                                                                   \
  "%67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "               \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, "               \
  "%95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, "      \
  "%109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, " \
  "%123, %124, %125, %126, %127, %128, %129, %130"
#define BIND_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 1), BIND_4(i + 2), BIND_4(i + 3)
#define BIND_64(i) BIND_16(i), BIND_16(i + 4), BIND_16(i + 8), BIND_16(i + 12)
#define BIND_128(i) BIND_64(i), BIND_64(i + 16)

// An instruction takes 32 bytes of each row. A descriptor's upper word says that the tile is
// swizzled, and that eight rows take 1024 bytes.
#define QUARTER(shape, list, flags, adds)                                         \
  "mov.b64 a, {%0, 0x40000040}; mov.b64 b, {%1, 0x40000040};\n"                   \
  "wgmma.mma_async.sync.aligned." shape " {" list "}, a, b, " adds ", 1, 1" flags \
  ";\n"                                                                           \
  "add.u32 %0, %0, 2; add.u32 %1, %1, 2;\n"
#define WGMMA(shape, flags, count)                                                          \
  asm volatile(                                                                             \
      "{ .reg .b64 a, b; .reg .pred adds; setp.ne.u32 adds, %2, 0;\n"                       \
      "wgmma.fence.sync.aligned;\n" QUARTER(shape, SUMS_##count, flags, "adds")             \
          QUARTER(shape, SUMS_##count, flags, "1") QUARTER(shape, SUMS_##count, flags, "1") \
              QUARTER(shape, SUMS_##count, flags, "1") "wgmma.commit_group.sync.aligned; }" \
      : "+r"(a), "+r"(b), "+r"(adds), BIND_##count(0)::"memory");                           \
  meanwhile();                                                                              \
  asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_##count(0)::"memory")
#define WGMMA_OF_ANY_TYPE(columns, count)                       \
  if constexpr (kType == Operand::kE4m3) {                      \
    WGMMA("m64n" columns "k32.f32.e4m3.e4m3", "", count);       \
  } else if constexpr (kType == Operand::kBfloat16) {           \
    WGMMA("m64n" columns "k16.f32.bf16.bf16", ", 0, 0", count); \
  } else {                                                      \
    WGMMA("m64n" columns "k16.f32.f16.f16", ", 0, 0", count);   \
  }

// The 64 rows of `rows` times the transpose of `columns`, which has 8 rows for each fragment. A
// warp gets 16 rows, laid out as by multiply_add. Unless it `adds`, it overwrites the sums.
// meanwhile() runs while the tensor cores do, and must not touch the sums.
template <Operand kType, int kFragments, class Meanwhile>
__device__ inline void multiply_tiles(float (&sums)[kFragments][4], const void* rows,
                                      const void* columns, u32 adds, Meanwhile meanwhile) {
  static_assert(kFragments == 4 || kFragments == 16 || kFragments == 32);
  u32 a = tile_descriptor(rows), b = tile_descriptor(columns);
  if constexpr (kFragments == 4) {
    WGMMA_OF_ANY_TYPE("32", 16)
  } else if constexpr (kFragments == 16) {
    WGMMA_OF_ANY_TYPE("128", 64)
  } else {
    WGMMA_OF_ANY_TYPE("256", 128)
  }
}

// Lets the TMA and wgmma see the ordinary writes to shared memory that this thread has acquired.
__device__ inline void fence_shared_for_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A whole warpgroup gives registers to the block's others, or takes them.
template <int kRegisters>
__device__ inline void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
