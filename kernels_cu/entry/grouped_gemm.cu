// The experts' GEMM: each expert's rows times its transposed weights, with the counts of rows read
// on the GPU. A block stays for the whole launch: its loaders run ahead of its multipliers, from
// tile to tile. gemm_shape.cuh has the tiles and the stages.

#include "core/shared_memory.cuh"
#include "stages/gemm_epilogue.cuh"
#include "stages/gemm_load.cuh"

struct Params {
  GemmMaps maps;
  Groups groups;
  GemmInputs inputs;
  GemmOutputs outputs;
  u32* counter;
};

// Two warpgroups of multipliers need more than their equal share of the registers.
constexpr bool kMovesRegisters = kUsesWgmma && kThreads > 256;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm(const __grid_constant__ Params p) {
  GemmShared& shared = shared_memory<GemmShared>();
  if (threadIdx.x == 0) {
    if constexpr (kUsesWgmma) ptx::prefetch_tensor_map(p.maps.weights);
    if constexpr (kTmaLoadsX) ptx::prefetch_tensor_map(p.maps.x);
  }
  Block::for_each<kStages>(kStages, [&](int stage) {
    shared.init(stage);
    ptx::fence_shared_for_async();
  });
  Block::sync();
  if constexpr (kIsPaired) ptx::sync_cluster();

  if (Loaders::has_warp(Block::warp())) {
    if constexpr (kMovesRegisters) ptx::keep_registers<56>();
    GemmLoader{p.groups, p.inputs, p.maps, p.counter, {shared}}.run();
  } else {
    if constexpr (kMovesRegisters) ptx::take_registers<224>();
    follow_previous_kernel();
    GemmMultiplier{{shared}, p.inputs.scales_are_packed != 0}.run(
        [&](Sums& sums, const Tile& tile, int first_row) {
          GemmEpilogue{p.outputs, p.groups.capacity, sums, tile}.run(first_row);
        });
  }
  // The other block's multipliers may still have to arrive at this one's barriers.
  if constexpr (kIsPaired) ptx::sync_cluster();
}
