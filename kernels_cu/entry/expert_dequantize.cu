// Turns the experts' FP8 rows into the weights' dtype. A block takes one row at a time.

#include "core/team.cuh"
#include "format/elements.cuh"
#include "stages/groups.cuh"

constexpr int kHidden = given::kHidden;

struct Params {
  Groups groups;
  const u64* x;        // [capacity, kHidden] e4m3
  const void* scales;  // [capacity, kScales] float32, or UE8M0 bytes padded to a multiple of 4
  Vector* out;         // [capacity, kHidden]
  int scales_are_packed;
};

constexpr int kScales = ceil_div(kHidden, kScaleChannels);
constexpr int kVectors = kHidden / kVectorChannels;

__device__ float scale_of(const Params& p, i64 row, int scale) {
  if (!p.scales_are_packed) return static_cast<const float*>(p.scales)[row * kScales + scale];
  const u32 exponent = static_cast<const u8*>(p.scales)[row * round_up(kScales, 4) + scale];
  return __uint_as_float(exponent << 23);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    expert_dequantize(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Group group = find_group<1>(p.groups, index);
    if (group.rows.size() == 0) return;
    const i64 row = group.rows.begin + group.tile;
#pragma unroll 4
    for (int vector = threadIdx.x; vector < kVectors; vector += kThreads) {
      const u64 bytes = p.x[row * kVectors + vector];
      const float scale = scale_of(p, row, vector * kVectorChannels / kScaleChannels);
      float channels[kVectorChannels];
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i) channels[i] = from_e4m3(bytes >> 8 * i) * scale;
      p.out[row * kVectors + vector] = to_vector(channels);
    }
  }
}
