// A team is a run of a block's warps with a barrier of its own, so that stages can share a launch.
#pragma once

#include "arch/memory.cuh"
#include "arch/ordering.cuh"
#include "core/warp.cuh"

constexpr int kThreads = given::kThreads;  // Of a block.

template <int kFirstThread, int kTeamThreads, int kBarrier>
struct Team {
  static constexpr int kThreads = kTeamThreads;
  static constexpr int kFirstWarp = kFirstThread / kLanes;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kEnd = kFirstThread + kThreads;

  __device__ static int thread() { return threadIdx.x - kFirstThread; }
  __device__ static int warp() { return kWarps == 1 ? 0 : ptx::warp_in_block() - kFirstWarp; }
  __device__ static bool has_warp(int warp_in_block) {
    return in_range(warp_in_block - kFirstWarp, kWarps);
  }
  // Whether the warp is the block's first, or its last. For most teams this compiles to false.
  __device__ static bool has_first(int warp_in_block) {
    return kFirstWarp == 0 && warp_in_block == 0;
  }
  __device__ static bool has_last(int warp_in_block) {
    return kEnd == ::kThreads && warp_in_block == kEnd / kLanes - 1;
  }
  // Warps come to the block's barrier from different places in the code, so it cannot be `aligned`.
  __device__ static void sync() {
    if constexpr (kWarps == 1) return __syncwarp();
    kBarrier == 0 ? ptx::await_barrier<0, kThreads>()
                  : ptx::sync_named_barrier<kBarrier, kThreads>();
  }

  // A thread for each index below `count`, which is at most kMost.
  template <int kMost, class Visit>
  __device__ static void for_each(int count, Visit visit) {
    for_each_step<kMost, kThreads>(thread(), count, visit);
  }

  // These span this team in all blocks, for small tasks beside the rows. spare_warp and
  // spare_thread number them from the far end of the grid and of the team, where warps have the
  // fewest rows to move.
  __device__ static int grid_warps() { return kWarps * gridDim.x; }
  __device__ static int grid_threads() { return kThreads * gridDim.x; }
  __device__ static int spare_warp() { return grid_warps() - 1 - warp() * gridDim.x - blockIdx.x; }
  __device__ static int spare_thread() { return spare_warp() * kLanes + lane_id(); }

  // This team in all blocks asks the L2 cache for the start of an array, if there is one: a line
  // for each thread. This reads nothing, so it may precede await_previous_kernel.
  __device__ static void prefetch(const void* array, i64 bytes) {
    const u32 byte = (thread() * gridDim.x + blockIdx.x) * kCacheLineBytes;
    if (array && byte < bytes) ptx::prefetch(static_cast<const char*>(array) + byte);
  }
};

using Block = Team<0, kThreads, 0>;
// Parts of the block for what it does as a call begins. They have no barrier of their own.
using AllButFirstWarp = Team<kLanes, kThreads - kLanes, 0>;
using LastWarp = Team<kThreads - kLanes, kLanes, 0>;

// One team passes what it has written on to another, and does not wait for that one. Every warp of
// each makes its call once.
template <class Givers, class Takers, int kBarrier>
struct Handoff {
  static constexpr int kBoth = Givers::kThreads + Takers::kThreads;

  __device__ static void give() { ptx::arrive_at_barrier<kBarrier, kBoth>(); }
  __device__ static void take() { ptx::await_barrier<kBarrier, kBoth>(); }
};
