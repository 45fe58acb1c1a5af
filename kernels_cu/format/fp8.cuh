// The FP8 cast of dispatch: a row copy that reads the config's dtype and writes e4m3 and scales.
#pragma once

#include "core/piece.cuh"
#include "format/elements.cuh"

constexpr int kHidden = given::kHidden;
constexpr bool kPowerOfTwoScales = given::kPowerOfTwoScales;

__device__ inline float scale_for(float largest_magnitude) {
  const float scale = e4m3_scale(largest_magnitude);
  if constexpr (!kPowerOfTwoScales) return scale;
  constexpr u32 kMantissa = 0x7fffff;
  return __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
}

// Divides many values by one scale. The reciprocal alone would round some of them the other way;
// with one correction the result is a true division's for all 16-bit values, as a test shows.
struct Divider {
  float scale, reciprocal;

  __device__ explicit Divider(float scale) : scale(scale), reciprocal(reciprocal_of_scale(scale)) {}

  __device__ float operator()(float value) const {
    if constexpr (kElementBytes == 4) return value / scale;
    const float estimate = value * reciprocal;
    // An infinite scale must give 0, not NaN.
    const float excess = fmaf(estimate, fminf(scale, kLargestFloat), -value);
    return fmaf(-excess, reciprocal, estimate);
  }
};

// A warp casts piece number `index` of a row, which is taken kTogether pieces at a time.
template <int kTogether>
struct Fp8Piece {
  static constexpr int kLaneChannels = kHidden % 16 == 0 ? 16 : 8;
  static constexpr int kPerRow = ceil_div(kHidden, kLaneChannels* kLanes);

  __device__ void start(const char* row, int index) {
    const int first = first_channel(index);
    const auto* from = reinterpret_cast<const Vector*>(row + first * kElementBytes);
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      loaded_[i] = is_in_row(first) ? ptx::load<true>(from + i) : Vector{};
  }

  // Finds the largest magnitudes. Several pieces do so before any encodes, so their shuffles
  // overlap.
  __device__ void measure() {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      largest[i % 4] = fmaxf(largest[i % 4], fabsf(channel(i)));
    scale_ = largest_among<kLanesPerScale>(
        fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
  }

  __device__ void encode() {
    const Divider divide(scale_for(scale_));
    scale_ = divide.scale;
    const auto pair = [&](int i) {
      return to_e4m3_pair(divide(channel(i)), divide(channel(i + 1)));
    };
#pragma unroll
    for (int i = 0; i < kLaneChannels / 4; ++i) fp8_.words[i] = pair(4 * i) | pair(4 * i + 2) << 16;
  }

  __device__ void store(char* row, int index) const {
    const int first = first_channel(index);
    if (is_in_row(first))
      store_unit<false>(reinterpret_cast<decltype(fp8_.unit)*>(row + first), fp8_.unit);
  }

  // To each of the first kPlaces lanes' addresses that is not null. Each lane that shares a scale
  // takes it to another place, so that a place gets one write.
  template <int kPlaces>
  __device__ void store_scales(char* scales, int index) const {
#pragma unroll
    for (int base = 0; base < kPlaces; base += kLanesPerScale) {
      auto* to = reinterpret_cast<float*>(from_lane(scales, base + lane_id() % kLanesPerScale));
      const int scale = index * kPieceScales + lane_id() / kLanesPerScale;
      if (to && is_in_row(scale * kScaleChannels)) to[scale] = scale_;
    }
  }

 private:
  static constexpr int kVectors = kLaneChannels / kVectorChannels;
  static constexpr int kLanesPerScale = kScaleChannels / kLaneChannels;
  static constexpr int kPieceScales = kLanes / kLanesPerScale;

  __device__ static int first_channel(int index) {
    return (index * kLanes + lane_id()) * kLaneChannels;
  }

  __device__ static bool is_in_row(int channel) {
    return kHidden % (kTogether * kLanes * kLaneChannels) == 0 || channel < kHidden;
  }

  __device__ float channel(int i) const {
    return channel_of(loaded_[i / kVectorChannels], i % kVectorChannels);
  }

  Vector loaded_[kVectors] = {};
  union {
    u32 words[kLaneChannels / 4];
    UnitOfRow<kLaneChannels> unit;
  } fp8_ = {};
  float scale_ = 0;
};

// The codec of a send that casts: see Verbatim for what one has. A warp has kPieces in flight, and
// writes them to up to kPlaces.
template <int kPieces, int kPlaces>
struct CastToFp8 {
  static constexpr int kChunks = ceil_div(Fp8Piece<kPieces>::kPerRow, kPieces);
  static constexpr bool kUsesTma = false;
  static constexpr bool kMakesScales = true;
  struct Shared {};

  __device__ CastToFp8(Shared&) {}

  __device__ void start(const char* row, int chunk) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces_[i].start(row, chunk * kPieces + i);
  }

  __device__ void encode() {
#pragma unroll
    for (auto& piece : pieces_) piece.measure();
#pragma unroll
    for (auto& piece : pieces_) piece.encode();
  }

  __device__ void finish(char* row, char* scales, int chunk) const {
    for_each_address(row, [&](char* to) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces_[i].store(to, chunk * kPieces + i);
    });
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      pieces_[i].template store_scales<kPlaces>(scales, chunk * kPieces + i);
  }

  __device__ void precede_release() {}

 private:
  Fp8Piece<kPieces> pieces_[kPieces];
};
