// A dispatch's FP8 rows in the config's dtype, with zeros where there is no token. A warp takes one
// row at a time.

#include "core/team.cuh"
#include "format/elements.cuh"

constexpr int kVectors = given::kHidden / kVectorChannels;
constexpr int kScales = ceil_div(given::kHidden, kScaleChannels);

using Codes = Select<kVectorChannels == 8, u64, u32>::Type;  // The e4m3 of one Vector of `out`.

struct Params {
  const Codes* x;       // [capacity, kHidden]
  const float* scales;  // [capacity, kScales]
  const int* source;    // [capacity]
  Vector* out;
  int capacity;
};

__device__ Vector widened(const Params& p, i64 row, int vector) {
  const Codes codes = p.x[row * kVectors + vector];
  const float scale = p.scales[row * kScales + vector * kVectorChannels / kScaleChannels];
  float channels[kVectorChannels];
#pragma unroll
  for (int i = 0; i < kVectorChannels; ++i) channels[i] = from_e4m3(codes >> 8 * i) * scale;
  return to_vector(channels);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    widen_rows(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  for (int row = Block::spare_warp(); row < p.capacity; row += Block::grid_warps()) {
    const bool has_token = p.source[row] >= 0;
#pragma unroll 4
    for (int vector = lane_id(); vector < kVectors; vector += kLanes)
      p.out[i64(row) * kVectors + vector] = has_token ? widened(p, row, vector) : Vector{};
  }
}
