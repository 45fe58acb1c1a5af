// A grouped GEMM's multipliers: each warp sums 16 rows of a tile, a stage at a time.
#pragma once

#include "arch/cluster.cuh"
#include "arch/mma.cuh"
#include "arch/wgmma.cuh"
#include "stages/gemm_shape.cuh"

// A fragment is 16 rows by 8 weight rows. Lane i has rows i / 4 and 8 + i / 4 of it, and in each
// the two columns from i % 4 * 2 on.
constexpr int kFragments = kTileWeights / 8;
constexpr int kPanelFragments = kPanelRows / 8;
using Sums = float[kFragments][4];

constexpr Operand kOperand = kIsFp8        ? Operand::kE4m3
                             : kIsBfloat16 ? Operand::kBfloat16
                                           : Operand::kFloat16;

// For mma without FP8: bytes `first` and `first + 1` of e4m3 as two float16, each 256 times too
// small. x_scale makes up for that, for both operands.
__device__ inline u32 widened(u32 bytes, int first) {
  const u32 pair = (bytes >> 8 * first & 0xff) << 8 | (bytes >> (8 * first + 8)) << 24;
  const u32 magnitudes = (pair & 0x7f007f00) >> 1;
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;
  return (pair & 0x80008000) | magnitudes | nans;
}

// As ptx::multiply_tiles, for one warp on any GPU.
template <int kCount>
__device__ inline void multiply_by_mma(float (&sums)[kCount][4], Stage& stage, int first_row,
                                       int first_weight) {
  const int lane = lane_id();
#pragma unroll 1
  for (int column = 0; column < kStepVectors; column += 2) {
    const Vector x = ptx::load_matrices(stage.x.at(first_row + lane % 16, column + lane / 16));
#pragma unroll
    for (int n = 0; n < kCount; n += 2) {
      const int row = first_weight + (n + lane / 16) * 8 + lane % 8;
      const Vector weights = ptx::load_matrices(stage.weights.at(row, column + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < 4; i += kIsFp8 ? 1 : 2) {
        const u32* w = &weights.word[i];
        if constexpr (kIsFp8) {
          // This permutes the channels, but alike in both operands.
          const u32 upper = x.word[i % 2 * 2], lower = x.word[i % 2 * 2 + 1];
          const Vector wide{widened(upper, 0), widened(lower, 0), widened(upper, 2),
                            widened(lower, 2)};
          ptx::multiply_add<false>(sums[n + i / 2], wide, widened(*w, 0), widened(*w, 2));
        } else {
          ptx::multiply_add<kIsBfloat16>(sums[n + i / 2], x, w[0], w[1]);
        }
      }
    }
  }
}

struct GemmMultiplier {
  Cursor cursor;
  bool scales_are_packed;
  int first_row = Multipliers::warp() * 16;  // In a tile.
  bool has_stage = false;                    // look_ahead saw the cursor's stage full.

  // finish(sums, tile, first_row) takes this warp's rows.
  template <class Finish>
  __device__ void run(Finish finish) {
#pragma unroll 1
    while (true) {
      ptx::await_phase(cursor.is_full(), cursor.lap);
      const Tile tile = read_tile();
      const int rows = tile.rows.size();
      // Only after a vote does the compiler keep wgmma's descriptors in uniform registers.
      if (lanes_where(!tile.exists())) return;
      if (first_row_of_group() >= rows) {
        for_each_step(tile, [&](int) { release(); });
        continue;
      }
      Sums sums = {};
      for_each_step(tile, [&](int step) { add_step(sums, step); });
      if (first_row < rows) finish(sums, tile, first_row);
    }
  }

 private:
  // Only the lane that releases the stage reads it: racecheck takes an arrival to order the
  // arriving lane's accesses alone.
  __device__ Tile read_tile() const {
    Tile own{};
    if (lane_id() == 0) own = cursor.label().tile;
    const Run rows{from_lane(own.rows.begin, 0), from_lane(own.rows.end, 0)};
    return {rows, from_lane(own.expert, 0), from_lane(own.first_output, 0),
            from_lane(own.slice, 0)};
  }

  // Of the warps that have to multiply together.
  __device__ int first_row_of_group() const { return kUsesWgmma ? first_row / 64 * 64 : first_row; }

  template <class Visit>
  __device__ void for_each_step(const Tile& tile, Visit visit) {
    const Run steps = tile.steps();
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; cursor.advance_to(++step)) {
      if (!has_stage) {
        ptx::await_phase(cursor.is_full(), cursor.lap);
        see_copies();
      }
      has_stage = false;
      visit(step);
    }
  }

  // wgmma reads through the async proxy, so rows that cp.async wrote need a fence.
  __device__ static void see_copies() {
    if constexpr (!kTmaLoadsX) ptx::fence_shared_for_async();
  }

  // Tests the next stage while this step's last product is under way. Between two steps the tensor
  // cores would idle during that test.
  __device__ void look_ahead() {
    Cursor next = cursor;
    next.advance();
    has_stage = ptx::has_phase_ended(next.is_full(), next.lap);
    see_copies();
  }

  __device__ void release() const {
    __syncwarp();
    if constexpr (kIsPaired) {
      if (lane_id() < 2) ptx::arrive_in(lane_id(), cursor.is_empty());
    } else if (lane_id() == 0) {
      ptx::arrive(cursor.is_empty());
    }
  }

  template <bool kAdds, int kCount, class Meanwhile>
  __device__ void multiply(float (&sums)[kCount][4], int first_weight, Meanwhile meanwhile) const {
    Stage& stage = cursor.stage();
    if constexpr (kUsesWgmma) {
      ptx::multiply_tiles<kOperand>(sums, stage.x.at(first_row_of_group(), 0),
                                    stage.weights.at(first_weight, 0), kAdds, meanwhile);
    } else {
#pragma unroll
      for (int i = 0; !kAdds && i < 4 * kCount; ++i) sums[i / 4][i % 4] = 0;
      multiply_by_mma(sums, stage, first_row, first_weight);
      meanwhile();
    }
  }

  __device__ void add_step(Sums& sums, int step) {
    if constexpr (kIsFp8) {
      add_scaled_step(sums, step);
    } else {
      multiply<true>(sums, 0, [&] { look_ahead(); });
      release();
    }
  }

  __device__ float x_scale(int row, int step) const {
    const u32 word = cursor.x_scales()[first_row + row][step % kScaleSteps];
    const float scale =
        __uint_as_float(scales_are_packed ? (word >> step % 4 * 8 & 0xff) << 23 : word);
    return kUsesWgmma ? scale : scale * (256.0f * 256.0f);
  }

  // Each step has scales of its own, so its products are made apart, as many as registers allow.
  __device__ void add_scaled_step(Sums& sums, int step) {
    constexpr int kAtOnce = kUsesWgmma ? kPanelFragments : 4;
    float x_scales[2], weight_scales[kWeightScales];
#pragma unroll
    for (int i = 0; i < 2; ++i) x_scales[i] = x_scale(8 * i + lane_id() / 4, step);
#pragma unroll
    for (int i = 0; i < kWeightScales; ++i) weight_scales[i] = cursor.label().weight_scales[i];
#pragma unroll
    for (int first = 0; first < kFragments; first += kAtOnce) {
      float products[kAtOnce][4];
      const bool is_last = first + kAtOnce == kFragments;
      multiply<false>(products, first * 8, [&] {
        if (is_last) look_ahead();
      });
      if (is_last) release();
#pragma unroll
      for (int n = first; n < first + kAtOnce; ++n) {
        const int panel = n / kPanelFragments;
        const int row = (kGated ? panel * kOutputs % kScaleChannels : 0) + n % kPanelFragments * 8;
        const float weight_scale = weight_scales[2 * panel + row / kScaleChannels];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[n][i] = fmaf(products[n - first][i], x_scales[i / 2] * weight_scale, sums[n][i]);
      }
    }
  }
};
