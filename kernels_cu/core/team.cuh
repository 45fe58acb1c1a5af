// A team is a run of a block's warps with a barrier of its own, so that stages can share a launch.
#pragma once

#include "arch/memory.cuh"
#include "arch/ordering.cuh"
#include "core/warp.cuh"

constexpr int kThreads = given::kThreads;  // Of a block.

template <int kFirstThread, int kTeamThreads, int kBarrier>
struct Team {
  static constexpr int kThreads = kTeamThreads;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kEnd = kFirstThread + kThreads;

  __device__ static int thread() { return threadIdx.x - kFirstThread; }
  __device__ static int warp() { return ptx::warp_in_block() - kFirstThread / kLanes; }
  __device__ static bool has_this_warp() { return in_range(warp(), kWarps); }
  __device__ static void sync() { ptx::sync_named_barrier<kBarrier, kThreads>(); }

  // A thread for each index below `count`, which is at most kMost.
  template <int kMost, class Visit>
  __device__ static void for_each(int count, Visit visit) {
    for_each_step<kMost, kThreads>(thread(), count, visit);
  }

  // Over this team in all blocks, for side jobs. They count from the far end of the grid and of
  // the team, where warps have the fewest rows to move.
  __device__ static int grid_warps() { return kWarps * gridDim.x; }
  __device__ static int grid_threads() { return kThreads * gridDim.x; }
  __device__ static int spare_warp() { return grid_warps() - 1 - warp() * gridDim.x - blockIdx.x; }
  __device__ static int spare_thread() { return spare_warp() * kLanes + lane_id(); }

  // Asks the L2 cache for the start of a range, if there is an array: a line for each thread. This
  // reads nothing, so it may precede await_previous_kernel.
  __device__ static void prefetch(const void* array, i64 from_byte, i64 to_byte) {
    const i64 byte = from_byte + thread() * kCacheLineBytes;
    if (array && byte < to_byte) ptx::prefetch(static_cast<const char*>(array) + byte);
  }

  // The same for this block's share of an array's rows.
  __device__ static void prefetch_share(const void* array, int rows, i64 row_bytes) {
    const Run run = Run{0, rows}.part_of_block();
    prefetch(array, run.begin * row_bytes, run.end * row_bytes);
  }
};

using Block = Team<0, kThreads, 0>;
