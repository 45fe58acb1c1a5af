// What becomes of a warp's finished sums: the bias, the activation, the cast and the stores.
#pragma once

#include "stages/gemm_multiply.cuh"

constexpr bool kHasBias = given::kHasBias;
constexpr bool kClamps = given::kClamps;  // gpt-oss's activation, in place of SiLU.
// For a router's logits: the result is float32, its rows are padded to whole tiles, and each slice
// has a matrix of its own.
constexpr bool kKeepsFloats = given::kKeepsFloats;
// A gated GEMM's result is the next one's x, so it is FP8 if the inputs are. Each row of a tile
// gets one scale.
constexpr bool kCastsToFp8 = kGated && kIsFp8;

struct GemmOutputs {
  const u16* bias;  // [experts, kWeightRows]
  char* rows;       // [capacity, kOutputs]
  float* scales;    // [capacity, kColumnTiles], after a cast.
  float limit;      // Of the clamp.
};

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ inline float at_least(float value, float limit) { return value < limit ? limit : value; }

__device__ inline float activation(float gate, float up, float limit) {
  if constexpr (kClamps) {
    gate = at_most(gate, limit);
    up = at_least(at_most(up, limit), -limit) + 1.0f;
  }
  constexpr float kLog2OfE = 1.44269504f, kSlope = kClamps ? 1.702f : 1.0f;
  return gate * ptx::rough_reciprocal(1.0f + ptx::rough_exp2(-kSlope * kLog2OfE * gate)) * up;
}

// Among four adjacent lanes, lane i's word j becomes lane j's word i.
__device__ inline Vector transposed_in_quads(Vector v) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = lane_id() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      u32 &a = v.word[low], &b = v.word[low + bit];
      const u32 got = __shfl_xor_sync(kWholeWarp, is_upper ? a : b, bit);
      a = is_upper ? got : a;
      b = is_upper ? b : got;
    }
  }
  return v;
}

struct GemmEpilogue {
  const GemmOutputs& out;
  int capacity;
  Sums& sums;
  const Tile& tile;

  __device__ void run(int first_row) const {
    if constexpr (kHasBias) add_bias();
    if constexpr (kGated) activate();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_id() / 4;
      const Row own{half, tile.rows.begin + row, row < tile.rows.size()};
      if constexpr (kKeepsFloats) {
        store_floats(own);
      } else if constexpr (kCastsToFp8) {
        store_fp8(own);
      } else {
        store_halves(own);
      }
    }
  }

 private:
  static constexpr int kOutputFragments = kTileOutputs / 8;

  // One of the two rows of which a lane holds sums: see kFragments.
  struct Row {
    int half;
    i64 number;
    bool exists;
  };

  __device__ static int quad_lane() { return lane_id() % 4; }
  __device__ bool has_fragment(int n) const {
    return kOutputs % kTileOutputs == 0 || tile.first_output + 8 * n < kOutputs;
  }

  __device__ void add_bias() const {
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      if (!has_fragment(n % kOutputFragments)) continue;
      const int row = tile.first_weight_row(n / kPanelFragments) + n % kPanelFragments * 8;
      const u32 pair = reinterpret_cast<const u32*>(out.bias + i64(tile.expert) * kWeightRows +
                                                    row)[quad_lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[n][i] += from_half(pair >> i % 2 * 16);
    }
  }

  __device__ void activate() const {
#pragma unroll
    for (int n = 0; n < kOutputFragments; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value =
            activation(sums[n][i], sums[kFragments - kOutputFragments + n][i], out.limit);
        sums[n][i] = has_fragment(n) ? value : 0.0f;
      }
    }
  }

  __device__ void store_floats(const Row& row) const {
    struct alignas(8) Pair {
      float low, high;
    };
    const i64 first =
        (i64(tile.slice) * capacity + row.number) * kColumnTiles * kTileOutputs + tile.first_output;
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      if (row.exists)
        reinterpret_cast<Pair*>(out.rows)[first / 2 + 4 * n + quad_lane()] = {
            sums[n][2 * row.half], sums[n][2 * row.half + 1]};
    }
  }

  // Lanes swap their pairs, so that each stores a whole fragment's row at once.
  __device__ void store_halves(const Row& row) const {
    auto* to =
        reinterpret_cast<Vector*>(out.rows + (row.number * kOutputs + tile.first_output) * 2);
#pragma unroll
    for (int first = 0; first < kOutputFragments; first += 4) {
      Vector pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.word[i] =
            to_half_pair(sums[first + i][2 * row.half], sums[first + i][2 * row.half + 1]);
      const Vector own = transposed_in_quads(pairs);
      if (row.exists && has_fragment(first + quad_lane()))
        ptx::store<false>(to + first + quad_lane(), own);
    }
  }

  __device__ void store_fp8(const Row& row) const {
    const auto value = [&](int n, int i) { return sums[n][2 * row.half + i]; };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kOutputFragments; ++i)
      largest = fmaxf(largest, fabsf(value(i / 2, i % 2)));
    const float scale = e4m3_scale(largest_among<4>(largest)), factor = reciprocal_of_scale(scale);
    if (row.exists && quad_lane() == 0)
      out.scales[row.number * kColumnTiles + tile.first_output / kTileOutputs] = scale;

    const auto pair = [&](int n) {
      return to_e4m3_pair(value(n, 0) * factor, value(n, 1) * factor);
    };
    auto* to = reinterpret_cast<Vector*>(out.rows + row.number * kOutputs + tile.first_output);
#pragma unroll
    for (int first = 0; first < kOutputFragments; first += 8) {
      Vector pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.word[i] = pair(first + 2 * i) | pair(first + 2 * i + 1) << 16;
      // Each word now has a pair of both of this lane's fragments.
      const Vector mixed = transposed_in_quads(pairs);
      Vector own;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        own.word[i] =
            __byte_perm(mixed.word[i % 2 * 2], mixed.word[i % 2 * 2 + 1], i < 2 ? 0x5410 : 0x7632);
      if (row.exists && has_fragment(first + 2 * quad_lane()))
        ptx::store<false>(to + first / 2 + quad_lane(), own);
    }
  }
};
