// A grouped GEMM's loaders: they find the block's tiles, and keep the ring of stages full.
#pragma once

#include "arch/async_copy.cuh"
#include "arch/cluster.cuh"
#include "stages/gemm_shape.cuh"

struct GemmInputs {
  const char* x;
  const u32* x_scales;  // float32, or four UE8M0 bytes to a word.
  const int* gather;    // For each row of the groups, its row of x. Null if that is the same.
  int x_rows;
  int x_stride;        // In bytes.
  int x_scale_stride;  // In words.
  int scales_are_packed;
  const char* weights;         // [experts, kWeightRows, kInputBytes]
  const float* weight_scales;  // [experts, kWeightScaleRows, kSteps]
};

constexpr int kWeightScaleRows = ceil_div(kWeightRows, kScaleChannels);

// The TMA's tensor maps, used only with wgmma. Their boxes are a step wide.
struct GemmMaps {
  TensorMap weights;  // A panel at a time.
  TensorMap x;        // kBoxRows at a time, so that a tile of few rows loads little.
};
constexpr int kBoxRows = given::kBoxRows;

// A layer's second GEMM starts only after its first has awaited the kernels before it. So the
// groups and the weights are final, and the first tile's can load while the first GEMM ends.
constexpr int kEarlySteps = given::kFollowsGemm && kUsesWgmma ? smaller(kSteps, kStages) : 0;

__device__ inline void follow_previous_kernel() {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
}

struct GemmLoader {
  const Groups& groups;
  const GemmInputs& in;
  const GemmMaps& maps;
  u32* counter;  // Of the tiles that blocks have claimed, from 0. Null for round robin.
  Cursor cursor;
  u32 claims = 0;

  __device__ void run() {
    if constexpr (kEarlySteps == 0) follow_previous_kernel();
#pragma unroll 1
    for (u32 index = blockIdx.x;; index = next_after(index)) {
      const Tile tile = Tile::for_block(groups, index);
      const bool is_early = kEarlySteps > 0 && index == blockIdx.x;
      if (is_early) load_early(tile);
      if (!tile.exists()) return announce_end();
      load(tile, is_early ? kEarlySteps : 0);
    }
  }

 private:
  static constexpr int kRowsAtOnce = Loaders::kThreads / kStepVectors;
  static constexpr int kPasses = kTileRows / kRowsAtOnce;
  static constexpr int kScaleRowsAtOnce = Loaders::kThreads / kScaleSteps;
  static constexpr int kScalePasses = kTileRows / kScaleRowsAtOnce;

  // In a round robin, blocks drift apart over many tiles, and then each reads its weights from
  // memory. Claimed tiles start in their order, so those that share weights find them in the L2
  // cache.
  __device__ u32 next_after(u32 index) {
    if (!counter) return index + gridDim.x;
    if constexpr (kIsPaired) return gridDim.x + claim_for_pair() + place_in_pair();
    Loaders::sync();
    if (Loaders::thread() == 0) cursor.shared.claimed = atomicAdd(counter, 1u);
    Loaders::sync();
    return gridDim.x + cursor.shared.claimed;
  }

  __device__ static u32 place_in_pair() { return blockIdx.x % 2; }

  // A tile is longer than the ring. So by its end the multipliers of both blocks have released a
  // stage of it, which all loaders filled after they had read the claim before.
  __device__ u32 claim_for_pair() {
    static_assert(!kIsPaired || kSteps > kStages);
    GemmShared& shared = cursor.shared;
    if (Loaders::thread() == 0) {
      ptx::arrive_and_expect(&shared.has_claim, sizeof(shared.claimed));
      if (place_in_pair() == 0) {
        const u32 first = atomicAdd(counter, 2u);
        for (u32 block = 0; block < 2; ++block)
          ptx::start_store_in(block, &shared.claimed, first, &shared.has_claim);
      }
    }
    ptx::await_store(&shared.has_claim, claims++ % 2);
    return shared.claimed;
  }

  // A thread copies the same column of every kRowsAtOnce-th row, so its swizzle never changes.
  __device__ static int first_row() { return u32(Loaders::thread()) / kStepVectors; }
  __device__ static int column() { return u32(Loaders::thread()) % kStepVectors; }

  // Without a branch on the row, so that a thread's lookups are in flight together.
  __device__ u32 row_of_x(Run rows, int row) const {
    const int own = rows.begin + min(row, rows.size() - 1);
    return min(u32(in.gather ? ptx::load_early(in.gather + own) : own), u32(in.x_rows - 1));
  }

  // The bytes may reach a stage's barrier before open_stage says to expect them.
  __device__ void load_early(const Tile& tile) const {
    if (tile.exists() && Loaders::thread() == 0) {
#pragma unroll 1
      for (int step = 0; step < kEarlySteps; ++step)
        load_weights({cursor.shared, u32(step)}, tile, step);
    }
    follow_previous_kernel();
  }

  __device__ void load(const Tile& tile, int early_steps) {
    u32 rows[kPasses], scale_rows[kScalePasses];
#pragma unroll
    for (int pass = 0; !kTmaLoadsX && pass < kPasses; ++pass)
      rows[pass] = row_of_x(tile.rows, first_row() + pass * kRowsAtOnce);
#pragma unroll
    for (int pass = 0; kIsFp8 && pass < kScalePasses; ++pass)
      scale_rows[pass] =
          row_of_x(tile.rows, u32(Loaders::thread()) / kScaleSteps + pass * kScaleRowsAtOnce);
    // Rows past the tile's end keep stale bytes, which only reach sums that are not stored.
    const int rows_left = tile.rows.size() - first_row();

    const Run steps = tile.steps();
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; cursor.advance_to(++step)) {
      const Source x = source_at(in.x, step);
      Vector* to = ptx::as_base(cursor.stage().x.at(first_row(), column()));
      ptx::await_phase(cursor.is_empty(), cursor.lap ^ 1);
      // The warps take turns, since with small tiles one would be slower than the tensor cores.
      if (Loaders::thread() == u32(step) % Loaders::kWarps * kLanes)
        open_stage(tile, step, step < early_steps);
      if constexpr (!kUsesWgmma) copy_weights(tile, step);
#pragma unroll
      for (int pass = 0; !kTmaLoadsX && pass < kPasses; ++pass) {
        ptx::start_copy(to + pass * Loaders::kThreads, x.first + u64(rows[pass]) * u32(in.x_stride),
                        x.is_in_row, pass * kRowsAtOnce < rows_left);
      }
      if (kIsFp8 && step % kScaleSteps == 0) load_x_scales(scale_rows, step);
      if constexpr (kIsFp8) load_weight_scales(tile, step);
      ptx::arrive_after_copies(cursor.is_full());
    }
  }

  // This thread's vector of a matrix's first row. Past the end of a row it copies zeros.
  struct Source {
    const char* first;
    bool is_in_row;
  };

  __device__ static Source source_at(const char* matrix, int step) {
    const int byte = step * kStepBytes + column() * sizeof(Vector);
    const bool is_in_row = kInputBytes % kStepBytes == 0 || byte < kInputBytes;
    return {ptx::as_base(matrix + (is_in_row ? byte : 0)), is_in_row};
  }

  // One thread calls this. Its arrival also releases the label's tile.
  __device__ void open_stage(const Tile& tile, int step, bool has_weights) const {
    if (step == tile.steps().begin) cursor.label().tile = tile;
    if constexpr (kUsesWgmma) {
      Stage& stage = cursor.stage();
      const int boxes = kTmaLoadsX ? ceil_div(tile.rows.size(), kBoxRows) : 0;
      ptx::arrive_and_expect(cursor.is_full(), (kTileWeights + boxes * kBoxRows) * kStepBytes);
      if (!has_weights) load_weights(cursor, tile, step);
#pragma unroll
      for (int box = 0; box < kTileRows / kBoxRows; ++box) {
        if (box < boxes)
          ptx::start_tile_load(stage.x.at(box * kBoxRows, 0), maps.x,
                               tile.rows.begin + box * kBoxRows, step * kStepBytes,
                               cursor.is_full(), false);
      }
    } else {
      ptx::arrive(cursor.is_full());
    }
  }

  __device__ void load_weights(const Cursor& cursor, const Tile& tile, int step) const {
    const auto to = [&](int panel) { return cursor.stage().weights.at(panel * kPanelRows, 0); };
    const auto row = [&](int panel) {
      return tile.expert * kWeightRows + tile.first_weight_row(panel);
    };
    if constexpr (kIsPaired) {
      if (const int panel = place_in_pair(); tile.is_shared)
        return ptx::start_tile_multicast<2>(to(panel), maps.weights, row(panel), step * kStepBytes,
                                            cursor.is_full());
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::start_tile_load(to(panel), maps.weights, row(panel), step * kStepBytes, cursor.is_full(),
                           tile.is_only_reader);
    }
  }

  __device__ void copy_weights(const Tile& tile, int step) const {
    const Source source =
        source_at(in.weights + i64(tile.expert) * kWeightRows * kInputBytes, step);
#pragma unroll 4
    for (int row = first_row(); row < kTileWeights; row += kRowsAtOnce) {
      const int from =
          min(tile.first_weight_row(row / kPanelRows) + row % kPanelRows, kWeightRows - 1);
      ptx::start_copy(cursor.stage().weights.at(row, column()),
                      source.first + i64(from) * kInputBytes, source.is_in_row);
    }
  }

  // Adjacent threads take adjacent steps of a row. Packed scales have one word for all four.
  __device__ void load_x_scales(const u32 (&rows)[kScalePasses], int step) const {
    const int own = step + u32(Loaders::thread()) % kScaleSteps;
    const auto* first = reinterpret_cast<const char*>(
        ptx::as_base(in.x_scales + (in.scales_are_packed ? step / 4 : min(own, kSteps - 1))));
    u32* to = ptx::as_base(&cursor.x_scales()[0][0] + Loaders::thread());
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass)
      ptx::start_word_copy(to + pass * Loaders::kThreads,
                           first + u64(rows[pass]) * u32(4 * in.x_scale_stride));
  }

  __device__ void load_weight_scales(const Tile& tile, int step) const {
    if (const u32 which = Loaders::kThreads - 1 - Loaders::thread(); which < kWeightScales) {
      const int row = min(int(u32(tile.first_weight_row(which / 2)) / kScaleChannels + which % 2),
                          kWeightScaleRows - 1);
      ptx::start_word_copy(
          &cursor.label().weight_scales[which],
          in.weight_scales + (tile.expert * kWeightScaleRows + row) * kSteps + step);
    }
  }

  // A stage with no tile tells the multipliers to stop.
  __device__ void announce_end() {
    ptx::await_phase(cursor.is_empty(), cursor.lap ^ 1);
    if (Loaders::thread() == 0) {
      cursor.label().tile = Tile::none();
      ptx::arrive(cursor.is_full());
    }
    ptx::await_copies();
    ptx::arrive(cursor.is_full());
  }
};
