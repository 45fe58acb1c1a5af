// out = x times the transposed weights of each row's expert, on tensor cores. With kGated the
// weights are a gate matrix above an up matrix, and out = silu(gate) * up.
//
// At decode sizes the time goes to reading the weights once, so the design is a deep pipeline of
// background copies. A block takes kTileRows rows and kTileWeights rows of the weights at a time.

#include "arch/mma.cuh"
#include "core/team.cuh"
#include "format/elements.cuh"
#include "stages/groups.cuh"

constexpr int kInputs = given::kInputs;    // Channels of a row of x.
constexpr int kOutputs = given::kOutputs;  // Channels of a row of out.
constexpr bool kGated = given::kGated;
constexpr int kTileRows = given::kTileRows;
constexpr int kTileWeights = given::kTileWeights;
constexpr int kStepVectors = given::kStepVectors;  // Of each row, in one stage of the pipeline.
constexpr int kStages = given::kStages;
constexpr int kBlocksPerSm = given::kBlocksPerSm;

struct Params {
  Groups groups;
  const Vector* x;        // [capacity, kInputs]
  const Vector* weights;  // [num_experts, kWeightRows, kInputs]
  u32* out;               // [capacity, kOutputs], in pairs
};

constexpr int kWeightRows = kGated ? 2 * kOutputs : kOutputs;
constexpr int kTileOutputs = kGated ? kTileWeights / 2 : kTileWeights;
constexpr int kColumnTiles = ceil_div(kOutputs, kTileOutputs);
constexpr int kInputVectors = kInputs / kVectorChannels;
constexpr int kSteps = ceil_div(kInputVectors, kStepVectors);

// A warp owns all rows and 32 weight rows, as fragments of 16 rows by 8 weight rows.
constexpr int kRowFragments = kTileRows / 16;
constexpr int kWeightFragments = 4;
static_assert(kTileWeights == Block::kWarps * kWeightFragments * 8 && kStepVectors == 8);
using Sums = float[kRowFragments][kWeightFragments][4];

template <int kRows>
struct SharedTile {
  Vector vectors[kRows][kStepVectors];

  // Permuted, so that a column of eight rows touches every bank once.
  __device__ Vector* at(int row, int column) { return &vectors[row][column ^ row % 8]; }
};

struct Stage {
  SharedTile<kTileRows> x;
  SharedTile<kTileWeights> weights;
};

// With a gate, fragments alternate between gate and up, so that a thread gets both for an output.
__device__ int output_of(int weight_row) {
  return kGated ? weight_row / 16 * 8 + weight_row % 8 : weight_row;
}

__device__ void start_loading(Stage& stage, const Params& p, const RowTile& tile, int first_output,
                              int step) {
  constexpr int kRowsAtOnce = kThreads / kStepVectors;
  const int column = threadIdx.x % kStepVectors;
  const int input = step * kStepVectors + column;
#pragma unroll
  for (int base = 0; base < kTileWeights; base += kRowsAtOnce) {
    const int row = base + threadIdx.x / kStepVectors;
    const int output = first_output + output_of(row);
    const bool is_up = kGated && row / 8 % 2;
    const i64 from = i64(tile.expert) * kWeightRows + is_up * kOutputs + output;
    const bool valid = output < kOutputs && input < kInputVectors;
    ptx::start_copy(stage.weights.at(row, column),
                    p.weights + (valid ? from * kInputVectors + input : 0), valid);
  }
#pragma unroll
  for (int base = 0; base < kTileRows; base += kRowsAtOnce) {
    const int row = base + threadIdx.x / kStepVectors;
    // Rows past the tile's end keep stale data. They only reach sums that are never stored.
    if (row >= tile.num_rows) break;
    const bool valid = input < kInputVectors;
    ptx::start_copy(stage.x.at(row, column),
                    p.x + i64(tile.first_row + row) * kInputVectors + (valid ? input : 0), valid);
  }
}

__device__ void multiply(Sums& sums, Stage& stage, int num_rows) {
  const int lane = lane_id();
#pragma unroll
  for (int column = 0; column < kStepVectors; column += 2) {
    Vector weights[kWeightFragments / 2];
#pragma unroll
    for (int pair = 0; pair < kWeightFragments / 2; ++pair) {
      const int row = (Block::warp() * kWeightFragments + 2 * pair + lane / 16) * 8 + lane % 8;
      weights[pair] = ptx::load_matrices(stage.weights.at(row, column + lane / 8 % 2));
    }
#pragma unroll
    for (int m = 0; m < kRowFragments; ++m) {
      if (m * 16 >= num_rows) break;
      const Vector x = ptx::load_matrices(stage.x.at(m * 16 + lane % 16, column + lane / 16));
#pragma unroll
      for (int n = 0; n < kWeightFragments; ++n) {
        const u32* pair = &weights[n / 2].word[n % 2 * 2];
        ptx::multiply_add<kIsBfloat16>(sums[m][n], x, pair[0], pair[1]);
      }
    }
  }
}

__device__ float activation(const Sums& sums, int m, int n, int i) {
  const float value = sums[m][n][i];
  if constexpr (kGated) return value / (1.0f + __expf(-value)) * sums[m][n + 1][i];
  return value;
}

__device__ void store(const Sums& sums, const Params& p, const RowTile& tile, int first_output) {
#pragma unroll
  for (int n = 0; n < kWeightFragments; n += kGated ? 2 : 1) {
    const int weight_row = (Block::warp() * kWeightFragments + n) * 8 + lane_id() % 4 * 2;
    const int output = first_output + output_of(weight_row);
#pragma unroll
    for (int eight = 0; eight < 2 * kRowFragments; ++eight) {
      const int row = eight * 8 + lane_id() / 4;
      if (row >= tile.num_rows || output >= kOutputs) continue;
      const int m = eight / 2;
      const int i = eight % 2 * 2;
      p.out[(i64(tile.first_row + row) * kOutputs + output) / 2] =
          to_half_pair(activation(sums, m, n, i), activation(sums, m, n, i + 1));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    expert_matmul(const __grid_constant__ Params p) {
  auto* stages = reinterpret_cast<Stage*>(ptx::dynamic_shared());
  static_assert(kStages * sizeof(Stage) == given::kSharedBytes);
  ptx::await_previous_kernel();

  for (i64 index = blockIdx.x;; index += gridDim.x) {
    const RowTile tile = find_row_tile<kTileRows>(p.groups, index / kColumnTiles);
    if (tile.num_rows == 0) return;
    const int first_output = index % kColumnTiles * kTileOutputs;

    const auto load = [&](int step) {
      if (step < kSteps) start_loading(stages[step % kStages], p, tile, first_output, step);
      ptx::end_copy_group();
    };
    for (int step = 0; step < kStages - 1; ++step) load(step);

    Sums sums = {};
    for (int step = 0; step < kSteps; ++step) {
      ptx::await_copy_groups<kStages - 2>();
      // This step's stage is complete, and the previous step's is free.
      __syncthreads();
      load(step + kStages - 1);
      multiply(sums, stages[step % kStages], tile.num_rows);
    }
    store(sums, p, tile, first_output);
    // The next tile loads into stages that a slower warp may still be reading.
    __syncthreads();
  }
}
