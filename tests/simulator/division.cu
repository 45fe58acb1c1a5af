// Compares the cast's Divider with a true division, for 16-bit largest magnitudes `stride` apart
// and every value up to each.

#include "format/fp8.cuh"

struct Params {
  int end;  // The bits of infinity.
  int stride;
  i64* wrong;
};

extern "C" __global__ void division(const Params p) {
  if (threadIdx.x != 0) return;
  for (int largest = 0; largest < p.end; largest += p.stride) {
    const Divider divide(scale_for(from_half(largest)));
    *p.wrong += divide.scale != fmaxf(from_half(largest), 1e-4f) / kLargestE4m3;
    *p.wrong += divide.reciprocal != 1.0f / divide.scale;
    for (int bits = 0; bits <= largest; ++bits) {
      const float ours = divide(from_half(bits)), exact = from_half(bits) / divide.scale;
      *p.wrong += ours != exact && to_e4m3(ours) != to_e4m3(exact);
    }
  }
}
