// Compares the FP8 cast's division with a true division, for 16-bit largest magnitudes `stride`
// apart and every value up to each.

#include "format/blocks.cuh"

struct Params {
  int end;  // The bits of infinity.
  int stride;
  i64* wrong;
};

extern "C" __global__ void division(const Params p) {
  if (threadIdx.x != 0) return;
  for (int largest = 0; largest < p.end; largest += p.stride) {
    const Fp8Block<false> block(from_half(largest), 1);
    *p.wrong += block.scale != fmaxf(from_half(largest), 1e-4f) / kLargestE4m3;
    *p.wrong += reciprocal_of_scale(block.scale) != 1.0f / block.scale;
    for (int bits = 0; bits <= largest; ++bits) {
      const float ours = block.divided(from_half(bits)), exact = from_half(bits) / block.scale;
      *p.wrong += ours != exact && to_e4m3(ours) != to_e4m3(exact);
    }
  }
}
