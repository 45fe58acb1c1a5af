// The FP8 cast of dispatch: a piece that is loaded in the config's dtype and stored as e4m3.
#pragma once

#include "elements.cuh"
#include "piece.cuh"

__device__ inline float scale_for(float largest_magnitude) {
  const float scale = fmaxf(largest_magnitude, 1e-4f) / kLargestE4m3;
  if constexpr (!kPowerOfTwoScales) return scale;
  constexpr u32 kMantissa = 0x7fffff;
  return __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
}

struct QuantizedPiece {
  static constexpr int kLaneChannels = kHidden % 16 == 0 ? 16 : 8;
  static constexpr int kLanesPerScale = kScaleChannels / kLaneChannels;
  static constexpr int kPerRow = ceil_div(kHidden, kLaneChannels* kLanes);

  using Type = typename UnitOfRow<kLaneChannels>::Type;
  union {
    u32 words[kLaneChannels / 4];
    Type unit;
  };
  float scale;

  __device__ static int first_channel(int index) {
    return (index * kLanes + lane_id()) * kLaneChannels;
  }

  __device__ void load(const char* row, int index) {
    const int first = first_channel(index);
    const auto* from = reinterpret_cast<const Vector*>(row + first * kElementBytes);
    Vector loaded[kLaneChannels / kVectorChannels];
#pragma unroll
    for (int i = 0; i < kLaneChannels / kVectorChannels; ++i) {
      loaded[i] = first < kHidden ? from[i] : Vector{};
    }
    const auto channel = [&](int i) {
      return channel_of(loaded[i / kVectorChannels], i % kVectorChannels);
    };

    float largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) largest = fmaxf(largest, fabsf(channel(i)));
#pragma unroll
    for (int step = 1; step < kLanesPerScale; step *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, step));
    }
    scale = scale_for(largest);

    // A true division: multiplying by the reciprocal rounds some values the other way.
    const auto pair = [&](int i) {
      return to_e4m3_pair(channel(i) / scale, channel(i + 1) / scale);
    };
#pragma unroll
    for (int i = 0; i < kLaneChannels / 4; ++i) words[i] = pair(4 * i) | pair(4 * i + 2) << 16;
  }

  __device__ void store(char* slot, int index) const {
    const int first = first_channel(index);
    if (first >= kHidden) return;
    store_unit(reinterpret_cast<Type*>(slot + first), unit);
    if (first % kScaleChannels == 0) {
      reinterpret_cast<float*>(slot + kScalesOffset)[first / kScaleChannels] = scale;
    }
  }
};
