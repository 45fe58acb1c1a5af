// A row as a combine sends it: in the config's dtype, or as e4m3 and then an E8M0 scale for each
// 128 channels. A piece of either has the same channels in the same lanes. The scales are in such
// an order that a lane finds those of four units in one word.
#pragma once

#include "format/blocks.cuh"

constexpr int kRowBytes = given::kHidden * kElementBytes;
constexpr int kReplyBytes = given::kReplyBytes;
constexpr bool kRepliesAreFp8 = given::kRepliesAreFp8;

// A lane's share of a piece, in float32.
template <int kUnits>
using Channels = float[kUnits][kVectorChannels];

template <int kUnits>
struct PlainPiece : Piece<kRowBytes, kUnits> {
  __device__ void add_to(Channels<kUnits>& sum, float weight) const {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i)
        sum[unit][i] = fmaf(weight, channel_of(this->units[unit], i), sum[unit][i]);
    }
  }

  __device__ void encode(const Channels<kUnits>& sum, int) {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) this->units[unit] = to_vector(sum[unit]);
  }
};

template <int kUnits>
struct Fp8Piece {
  template <bool kEvictFirst>
  __device__ void load(const char* row, int index) {
    const auto* codes = reinterpret_cast<const Unit*>(row) + u32(Places::place_of(index, 0));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit)
      codes_[unit] =
          Places::is_in_row(Places::place_of(index, unit)) ? codes[unit * kLanes] : Unit{};
    scales_ = *reinterpret_cast<const Scales*>(row + offset_of_scales(index));
  }

  template <bool kEvictFirst>
  __device__ void store(char* row, int index) const {
    auto* codes = reinterpret_cast<Unit*>(row) + u32(Places::place_of(index, 0));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (Places::is_in_row(Places::place_of(index, unit))) codes[unit * kLanes] = codes_[unit];
    }
    const int own = lane_id() % kScaleLanes;
    if (own < kUnits) row[offset_of_scales(index) + own] = scales_;
  }

  __device__ void add_to(Channels<kUnits>& sum, float weight) const {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const float factor = weight * Block::value_of(u8(scales_ >> 8 * unit));
#pragma unroll
      for (int i = 0; i < kVectorChannels; i += 2) {
        const u32 pair = e4m3_pair_as_float16(ptx::half_of(codes_[unit].words[i / 4], i % 4));
        sum[unit][i] = fmaf(factor, ptx::from_float16(pair), sum[unit][i]);
        sum[unit][i + 1] = fmaf(factor, ptx::from_float16(pair >> 16), sum[unit][i + 1]);
      }
    }
  }

  // The whole warp calls this. Channels past the row's end may hold anything.
  __device__ void encode(const Channels<kUnits>& sum, int index) {
    float largest[kUnits] = {};
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i)
        largest[unit] = fmaxf(largest[unit], Block::magnitude(sum[unit][i]));
      if (!Places::is_in_row(Places::place_of(index, unit))) largest[unit] = 0;
    }
    // Each lane works out one unit's scale.
    const Block own(one_of_largest_among<kScaleLanes>(largest), 1);
    scales_ = own.scale;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const Block block = own.like_lane(lane_id() / kUnits * kUnits + unit);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const float* four = sum[unit] + 4 * word;
        codes_[unit].words[word] =
            ptx::joined(block.pair(four[0], four[1]), block.pair(four[2], four[3]));
      }
    }
  }

 private:
  using Block = MxBlock<kScaleChannels>;
  using Places = Piece<kRowBytes, kUnits>;
  static constexpr int kWords = kVectorChannels / 4;
  struct alignas(4 * kWords) Unit {
    u32 words[kWords];
  };
  using Scales =
      typename Select<kUnits == 4, u32, typename Select<kUnits == 2, u16, u8>::Type>::Type;
  static constexpr int kScaleLanes = kScaleChannels / kVectorChannels;
  static constexpr int kUnitScales = kLanes / kScaleLanes;
  static_assert(sizeof(Scales) == kUnits);
  static_assert(given::kHidden + Piece<kRowBytes, 4>::kPerRow * 4 * kUnitScales <= kReplyBytes);

  __device__ static u32 offset_of_scales(u32 index) {
    const u32 unit = index * kUnits;
    return given::kHidden + (unit / 4 * kUnitScales + lane_id() / kScaleLanes) * 4 + unit % 4;
  }

  Unit codes_[kUnits];
  u32 scales_;  // After `load` all units', and after `encode` one's.
};

template <int kUnits>
using ReplyPiece = typename Select<kRepliesAreFp8, Fp8Piece<kUnits>, PlainPiece<kUnits>>::Type;

// A row copy that makes FP8 replies of rows in the config's dtype: see row_copy.cuh.
template <int kUnits>
struct CopyAsFp8 {
  static constexpr int kChunks = PlainPiece<kUnits>::kPerRow;
  static constexpr bool kUsesTma = false;
  struct Shared {};

  __device__ CopyAsFp8(Shared&) {}

  __device__ void start(const char* row, int chunk, bool) {
    piece_.template load<true>(row, chunk);
  }

  __device__ void finish(char* row, int chunk, bool) const {
    Channels<kUnits> channels = {};
    piece_.add_to(channels, 1.0f);
    Fp8Piece<kUnits> reply;
    reply.encode(channels, chunk);
    for_each_address(row, [&](char* to) { reply.template store<false>(to, chunk); });
  }

  __device__ void precede_release() {}

 private:
  PlainPiece<kUnits> piece_;
};
