// A grouped GEMM's tiles, and the ring of stages in shared memory that they pass through.
//
// A tile is kTileRows rows of one expert times kTileWeights rows of its weights. It takes a step
// for every 128 bytes of those rows, and each step takes a stage.
#pragma once

#include "arch/mbarrier.cuh"
#include "core/team.cuh"
#include "format/elements.cuh"
#include "stages/groups.cuh"

constexpr int kInputs = given::kInputs;    // Channels of a row of x.
constexpr int kOutputs = given::kOutputs;  // Channels of a row of the result.
// The weights are a gate matrix above an up matrix, and the result is activation(gate, up).
constexpr bool kGated = given::kGated;
// x and the weights are e4m3. x has a scale for each row and step, and the weights one for each 128
// rows and step.
constexpr bool kIsFp8 = given::kIsFp8;
constexpr bool kUsesWgmma = given::kUsesWgmma;  // And the TMA. Else mma and cp.async.
// The TMA brings x too, unless its rows have to be gathered.
constexpr bool kTmaLoadsX = given::kTmaLoadsX;
constexpr int kTileRows = given::kTileRows;
constexpr int kTileWeights = given::kTileWeights;
constexpr int kStages = given::kStages;
// Split-K: a tile's steps are cut into so many slices, and each writes a result of its own.
constexpr int kSlices = given::kSlices;
// The L2 cache cannot feed the tensor cores of all SMs. So blocks may work in pairs, as a cluster:
// the two take adjacent tiles, and if those have the same weights each loads one panel for both.
constexpr int kClusterBlocks = given::kClusterBlocks;
constexpr bool kIsPaired = kClusterBlocks == 2;

using Loaders = Team<0, 128, 1>;
using Multipliers = Team<Loaders::kEnd, kTileRows / 16 * kLanes, 2>;  // A warp has 16 rows.
static_assert(Multipliers::kEnd == kThreads);

constexpr int kStepVectors = 8;
constexpr int kStepBytes = kStepVectors * sizeof(Vector);
constexpr int kInputBytes = kInputs * (kIsFp8 ? 1 : kElementBytes);
constexpr int kSteps = ceil_div(kInputBytes, kStepBytes);
constexpr int kSliceSteps = ceil_div(kSteps, kSlices);
static_assert(kInputBytes % sizeof(Vector) == 0 && (kSlices - 1) * kSliceSteps < kSteps);

// A tile's weights are one or two panels of adjacent rows. With a gate, one is of each matrix.
constexpr int kPanelRows = smaller(kTileWeights, kScaleChannels);
constexpr int kPanels = kTileWeights / kPanelRows;
constexpr int kWeightRows = kGated ? 2 * kOutputs : kOutputs;
constexpr int kTileOutputs = kGated ? kPanelRows : kTileWeights;
constexpr int kColumnTiles = ceil_div(kOutputs, kTileOutputs);
static_assert(!kGated || kPanels == 2);
static_assert(kClusterBlocks == 1 || (kIsPaired && kUsesWgmma && kPanels == 2 && kSlices == 1));

// The scales of x come for so many steps at once, with the first of them: a read costs as much for
// one word of a row as for several.
constexpr int kScaleSteps = 4;
static_assert(!kIsFp8 || kSlices == 1);

// Tiles that run together should share what they read in the L2 cache. So an expert's go down a
// band of so many rows of tiles, and then up again with the next weights. By that turn, the tiles
// that an odd band leaves over pair up with each other.
constexpr int kBandTiles = 16;

// What a block multiplies at a time. Tiles are numbered through the experts, with slices innermost.
struct Tile {
  Run rows;
  int expert;
  int first_output;
  int slice;
  bool is_only_reader;  // No other tile reads its weights, so those leave the L2 cache first.
  bool is_shared;       // The other block of the pair has the same weights.

  __device__ static Tile none() { return {{}, -1}; }
  __device__ bool exists() const { return expert >= 0; }

  // The tile that a block takes for that number. A pair's blocks go through their rings in step, so
  // one with no tile beside one with the last takes that without its rows.
  __device__ static Tile for_block(const Groups& groups, u32 index) {
    Tile own = number(groups, index);
    if (!kIsPaired || own.is_only_reader) return own;
    const Tile other = number(groups, index ^ 1);
    if (!own.exists()) return {{other.rows.end, other.rows.end}, other.expert, other.first_output};
    own.is_shared = own.expert == other.expert && own.first_output == other.first_output;
    return own;
  }

  // The whole warp calls this.
  __device__ static Tile number(const Groups& groups, u32 index) {
    const u32 whole = index / kSlices;
    const Group group = find_group<kTileRows>(groups, whole / kColumnTiles);
    const int row_tiles = ceil_div(group.rows.size(), kTileRows);
    if (row_tiles == 0) return none();
    const Run band = Run{0, row_tiles}.part(group.tile / kBandTiles, kBandTiles);
    const u32 in_band = (group.tile - band.begin) * kColumnTiles + whole % kColumnTiles;
    const int column = in_band / band.size(), down = in_band % band.size();
    return {group.rows.part(column % 2 ? band.end - 1 - down : band.begin + down, kTileRows),
            group.expert, column * kTileOutputs, int(index % kSlices), row_tiles == 1};
  }

  __device__ Run steps() const {
    return kSlices == 1 ? Run{0, kSteps} : Run{0, kSteps}.part(slice, kSliceSteps);
  }

  // Among its expert's. A panel may run past the end of its matrix: those sums are never used.
  __device__ int first_weight_row(int panel) const {
    return first_output + panel * (kGated ? kOutputs : kPanelRows);
  }
};

template <int kRows>
struct SwizzledTile {
  Vector vectors[kRows][kStepVectors];

  // As the TMA's 128-byte swizzle has it: a column of eight rows touches every bank once.
  __device__ Vector* at(int row, int column) { return &vectors[row][column ^ row % 8]; }
};

struct Stage {
  SwizzledTile<kTileRows> x;
  SwizzledTile<kTileWeights> weights;
};

// The up matrix need not start on a scale's first row, so a panel can have two scales.
constexpr int kWeightScales = 2 * kPanels;

// The small parts of a stage, which would spoil the tiles' alignment.
struct alignas(16) StageLabel {
  float weight_scales[kWeightScales];
  Tile tile;  // Only in a tile's first stage.
};

using XScales = u32[kIsFp8 ? kTileRows : 1][kScaleSteps];

struct GemmShared {
  Stage stages[kStages];
  StageLabel labels[kStages];
  XScales x_scales[kStages];  // A ring of their own, which turns no faster than the stages'.
  u64 is_full[kStages];
  u64 is_empty[kStages];
  u64 has_claim;  // In a pair, `claimed` comes from the first block.
  u32 claimed;

  __device__ void init(int stage) {
    // Each loader arrives when its copies have landed, and one of them again in open_stage.
    ptx::init_mbarrier(&is_full[stage], Loaders::kThreads + 1);
    // A loader may write to both blocks of a pair, so it waits for the multipliers of both.
    ptx::init_mbarrier(&is_empty[stage], kClusterBlocks * Multipliers::kWarps);
    if (kIsPaired && stage == 0) ptx::init_mbarrier(&has_claim, 1);
  }
};

// A thread's place in the ring.
struct Cursor {
  GemmShared& shared;
  u32 index = 0;
  u32 lap = 0;  // The parity of its trips round the ring, which is the mbarriers' phase.
  u32 scale_index = 0;

  __device__ Stage& stage() const { return shared.stages[index]; }
  __device__ StageLabel& label() const { return shared.labels[index]; }
  __device__ XScales& x_scales() const { return shared.x_scales[scale_index]; }
  __device__ u64* is_full() const { return &shared.is_full[index]; }
  __device__ u64* is_empty() const { return &shared.is_empty[index]; }

  __device__ void advance() {
    if (++index < kStages) return;
    index = 0;
    lap ^= 1;
  }

  // To that step of the same tile, or from its last to the next tile.
  __device__ void advance_to(int step) {
    advance();
    if (kIsFp8 && (step % kScaleSteps == 0 || step == kSteps))
      scale_index = (scale_index + 1) % kStages;
  }
};
