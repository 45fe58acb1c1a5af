// Number formats: the config's dtype, e4m3 and e2m1.
#pragma once

#include "arch/convert.cuh"
#include "core/warp.cuh"

constexpr int kElementBytes = given::kElementBytes;
constexpr bool kIsBfloat16 = given::kIsBfloat16;  // Else float16, or with 4 bytes float32.
constexpr int kVectorChannels = sizeof(Vector) / kElementBytes;

__device__ inline float from_half(u16 bits) {
  return kIsBfloat16 ? __uint_as_float(u32(bits) << 16) : ptx::from_float16(bits);
}

__device__ inline u32 to_half_pair(float low, float high) {
  return kIsBfloat16 ? ptx::to_bfloat16_pair(low, high) : ptx::to_float16_pair(low, high);
}

__device__ inline float channel_of(const Vector& vector, int channel) {
  if constexpr (kElementBytes == 4) {
    return __uint_as_float(vector.word[channel]);
  } else {
    return from_half(vector.word[channel / 2] >> (channel % 2 * 16));
  }
}

__device__ inline Vector to_vector(const float (&channels)[kVectorChannels]) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kElementBytes == 4) {
      vector.word[i] = __float_as_uint(channels[i]);
    } else {
      vector.word[i] = to_half_pair(channels[2 * i], channels[2 * i + 1]);
    }
  }
  return vector;
}

constexpr int kScaleChannels = 128;  // That share one scale.
constexpr float kLargestE4m3 = 448.0f;
constexpr u32 kE4m3NaN = 0x7f;
constexpr float kLargestFloat = 0x1.fffffep127f;

// These two go without a division's branch for extreme numbers, which a scale never is, and which
// keeps the compiler from overlapping one division with the next. The scale has a division's bits,
// and so has its reciprocal for the scales of all 16-bit numbers.
__device__ inline float e4m3_scale(float largest_magnitude) {
  const float largest = fmaxf(largest_magnitude, 1e-4f), estimate = largest * (1 / kLargestE4m3);
  const float scale = fmaf(fmaf(estimate, -kLargestE4m3, largest), 1 / kLargestE4m3, estimate);
  return largest > kLargestFloat ? largest : scale;
}

__device__ inline float reciprocal_of_scale(float scale) {
  const float estimate = ptx::rough_reciprocal(scale);
  return fmaf(estimate, -fmaf(fminf(scale, kLargestFloat), estimate, -1.0f), estimate);
}

// For GPUs without the instruction, and with the same result.
__device__ inline u32 to_e4m3(float value) {
  if (value != value) return kE4m3NaN;
  const u32 sign = __float_as_uint(value) >> 31 << 7;
  const float magnitude = fminf(fabsf(value), kLargestE4m3);
  // Subnormals are multiples of 2^-9, which is the last place of 2^14: the addition rounds.
  if (magnitude < 0x1p-6f) return sign | (__float_as_uint(magnitude + 0x1p14f) & 0xf);
  const u32 bits = __float_as_uint(magnitude);
  const u32 rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return sign | (rounded - ((127 - 7) << 3));
}

__device__ inline u32 to_e4m3_pair(float low, float high) {
  if constexpr (ptx::kConvertsToE4m3) {
    return ptx::to_e4m3_pair(low, high);
  } else {
    return to_e4m3(low) | to_e4m3(high) << 8;
  }
}

__device__ inline float from_e4m3(u8 bits) {
  if ((bits & kE4m3NaN) == kE4m3NaN) return __uint_as_float(0x7fc00000);
  // The same fields as a float16 whose exponent bias is 8 larger.
  return ptx::from_float16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
}

__device__ inline u32 e4m3_pair_as_float16(u16 pair) {
  if constexpr (ptx::kConvertsToE4m3) {
    return ptx::e4m3_pair_as_float16(pair);
  } else {
    return ptx::to_float16_pair(from_e4m3(pair), from_e4m3(pair >> 8));
  }
}

constexpr float kLargestE2m1 = 6.0f;

// To nearest, with ties to even, and no further than the largest.
__device__ inline u32 to_e2m1(float value) {
  const float magnitude = fminf(fabsf(value), kLargestE2m1);
  const u32 bits = __float_as_uint(magnitude);
  // Below 2 the values are multiples of a half, which is the last place of 2^22.
  const u32 code = magnitude < 2 ? __float_as_uint(magnitude + 0x1p22f) & 7
                                 : ((bits + 0x1fffff + (bits >> 22 & 1)) >> 22) - ((127 - 1) << 1);
  return __float_as_uint(value) >> 31 << 3 | code;
}
