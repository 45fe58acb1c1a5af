// The cast of dispatch: a row copy that reads the config's dtype, and writes codes and scales.
#pragma once

#include "format/blocks.cuh"

constexpr int kHidden = given::kHidden;

// A warp casts piece number `index` of a row, which is taken kTogether pieces at a time.
template <class Block, int kTogether>
struct CastPiece {
  static constexpr int kLaneChannels = kHidden % 16 == 0 ? 16 : 8;
  static constexpr int kPerRow = ceil_div(kHidden, kLaneChannels* kLanes);

  __device__ void start(const char* row, int index) {
    const int first = first_channel(index);
    const auto* from = reinterpret_cast<const Vector*>(row + first * kElementBytes);
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      loaded_[i] = is_in_row(first) ? ptx::load<true>(from + i) : Vector{};
  }

  // Several pieces do this before any encodes, so their shuffles overlap.
  __device__ void measure() {
    largest_ = largest_in_block<Block, kLaneChannels>([&](int i) { return channel(i); });
  }

  __device__ void encode(float global_scale = 1) {
    const Block block(largest_, global_scale);
    scale_ = block.scale;
    codes_.encode(block, [&](int i) { return channel(i); });
  }

  template <bool kEvictFirst = false>
  __device__ void store(char* row, int index) const {
    const int first = first_channel(index);
    auto* to = reinterpret_cast<decltype(codes_.unit)*>(row + first / (8 / Block::kCodeBits));
    if (is_in_row(first)) store_unit<kEvictFirst>(to, codes_.unit);
  }

  // To each of the first kPlaces lanes' addresses that is not null. Each lane that shares a scale
  // takes it to another place, so that a place gets one write.
  template <int kPlaces>
  __device__ void store_scales(char* scales, int index) const {
#pragma unroll
    for (int base = 0; base < kPlaces; base += kLanesPerScale) {
      auto* to = reinterpret_cast<Scale*>(from_lane(scales, base + lane_id() % kLanesPerScale));
      const int scale = index * kPieceScales + lane_id() / kLanesPerScale;
      if (to && is_in_row(scale * Block::kChannels)) to[scale] = scale_;
    }
  }

 private:
  using Scale = typename Block::Scale;
  static constexpr int kVectors = kLaneChannels / kVectorChannels;
  static constexpr int kLanesPerScale = Block::kChannels / kLaneChannels;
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
  Codes<Block, kLaneChannels> codes_ = {};
  float largest_ = 0;
  Scale scale_ = 0;
};

// The codec of a send that casts: see Verbatim for what one has. A warp has kPieces in flight, and
// writes them to up to kPlaces.
template <class Block, int kPieces, int kPlaces>
struct Cast {
  static constexpr int kChunks = ceil_div(CastPiece<Block, kPieces>::kPerRow, kPieces);
  static constexpr bool kUsesTma = false;
  static constexpr bool kMakesScales = true;
  struct Shared {};

  __device__ Cast(Shared&, const GlobalScale& global_scale) : global_scale_(global_scale) {}

  __device__ void start(const char* row, int chunk) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces_[i].start(row, chunk * kPieces + i);
    factor_ = global_scale_.value();
  }

  __device__ void encode() {
#pragma unroll
    for (auto& piece : pieces_) piece.measure();
#pragma unroll
    for (auto& piece : pieces_) piece.encode(factor_);
  }

  template <bool kEvictFirst>
  __device__ void finish(char* row, char* scales, int chunk) const {
    for_each_address(row, [&](char* to) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        pieces_[i].template store<kEvictFirst>(to, chunk * kPieces + i);
    });
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      pieces_[i].template store_scales<kPlaces>(scales, chunk * kPieces + i);
  }

  __device__ void precede_release() {}

 private:
  const GlobalScale& global_scale_;
  float factor_ = 1;
  CastPiece<Block, kPieces> pieces_[kPieces];
};
