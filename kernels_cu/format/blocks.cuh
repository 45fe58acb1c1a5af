// The narrow formats. In each, a block of kChannels shares a scale. A block is made from its
// largest `magnitude`, and `pair` then gives the codes of two of its values.
#pragma once

#include "core/piece.cuh"
#include "format/elements.cuh"

// e4m3 with a float32 scale, which may be rounded up to a power of two.
template <bool kPowerOfTwo>
struct Fp8Block {
  static constexpr int kChannels = kScaleChannels, kCodeBits = 8;
  using Scale = float;

  Scale scale;

  __device__ static float magnitude(float value) { return fabsf(value); }

  __device__ Fp8Block(float largest, float)
      : scale(scale_for(largest)), reciprocal_(reciprocal_of_scale(scale)) {}

  __device__ u32 pair(float low, float high) const {
    return to_e4m3_pair(divided(low), divided(high));
  }

  // The reciprocal alone would round some values the other way; with one correction the result is
  // a true division's for all 16-bit values, as a test shows.
  __device__ float divided(float value) const {
    if constexpr (kElementBytes == 4) return value / scale;
    const float estimate = value * reciprocal_;
    // An infinite scale must give 0, not NaN.
    const float excess = fmaf(estimate, fminf(scale, kLargestFloat), -value);
    return fmaf(-excess, reciprocal_, estimate);
  }

 private:
  __device__ static float scale_for(float largest) {
    const float scale = e4m3_scale(largest);
    if constexpr (!kPowerOfTwo) return scale;
    constexpr u32 kMantissa = 0x7fffff;
    return __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
  }

  float reciprocal_;
};

// e4m3 with an E8M0 scale: the least power of two with which no value exceeds 448.
template <int kBlockChannels>
struct MxBlock {
  static constexpr int kChannels = kBlockChannels, kCodeBits = 8;
  using Scale = u8;

  Scale scale;

  __device__ static float magnitude(float value) { return fabsf(value); }

  // 255, which is NaN, comes out as infinity. That makes NaN of such a block's zeros too.
  __device__ static float value_of(u32 scale) {
    return __uint_as_float(max(scale << 23, 1u << 22));
  }

  __device__ MxBlock(float largest, float) {
    // 448 is 1.75 * 2^8, so a larger mantissa carries into the exponent.
    const int exponent = max(int((__float_as_uint(largest) + 0x1fffff) >> 23) - 8, 0);
    const bool is_finite = largest <= kLargestFloat;
    scale = is_finite ? exponent : 255;
    factor_ = is_finite ? __uint_as_float((254 - exponent) << 23) : 0.0f;
  }

  __device__ u32 pair(float low, float high) const {
    return to_e4m3_pair(low * factor_, high * factor_);
  }

  // The whole warp calls this, for a block that encodes as that lane's does.
  __device__ MxBlock like_lane(int lane) const {
    MxBlock other = *this;
    other.factor_ = from_lane(factor_, lane);
    return other;
  }

 private:
  float factor_;
};

// A factor on all of a call's values. Only NVFP4 has one.
struct GlobalScale {
  const float* on_gpu;  // Or null.
  float otherwise;

  __device__ float value() const { return on_gpu ? *on_gpu : otherwise; }
};

// e2m1 with an e4m3 scale.
struct Nvfp4Block {
  static constexpr int kChannels = 16, kCodeBits = 4;
  using Scale = u8;

  Scale scale;

  // e2m1 has no NaN, so one counts as infinity, which makes NaN of the scale.
  __device__ static float magnitude(float value) {
    return fminf(fabsf(value), __uint_as_float(0x7f800000));
  }

  __device__ Nvfp4Block(float largest, float global_scale) {
    const bool is_valid =
        largest <= kLargestFloat && global_scale > 0 && global_scale <= kLargestFloat;
    scale = is_valid ? to_e4m3_pair(largest * (1 / kLargestE2m1) * global_scale, 0) : kE4m3NaN;
    const bool has_values = is_valid && scale != 0;
    factor_ = has_values ? fminf(global_scale / from_e4m3(scale), kLargestFloat) : 0.0f;
  }

  __device__ u32 pair(float low, float high) const {
    return factor_ == 0 ? 0 : to_e2m1(low * factor_) | to_e2m1(high * factor_) << 4;
  }

 private:
  float factor_;
};

// The codes of kCount values, the first in the lowest bits. kCount of them are whole words.
template <class Block, int kCount>
union Codes {
  static constexpr int kBytes = kCount * Block::kCodeBits / 8;

  u32 words[kBytes / 4];
  UnitOfRow<kBytes> unit;

  template <class Value>
  __device__ void encode(const Block& block, Value value) {
    constexpr int kPairs = 16 / Block::kCodeBits;  // In a word.
#pragma unroll
    for (int word = 0; word < kBytes / 4; ++word) {
      words[word] = 0;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int first = 2 * (word * kPairs + i);
        words[word] |= block.pair(value(first), value(first + 1)) << i * 2 * Block::kCodeBits;
      }
    }
  }
};

// The whole warp calls this, each lane with kCount values of a block that its neighbours share.
template <class Block, int kCount, class Value>
__device__ inline float largest_in_block(Value value) {
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    largest[i % 4] = fmaxf(largest[i % 4], Block::magnitude(value(i)));
  return largest_among<Block::kChannels / kCount>(
      fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
}
