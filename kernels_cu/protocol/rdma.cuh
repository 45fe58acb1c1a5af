// Every put and signal.
//
// Addresses at a peer are offsets from State::buffer_of[peer]. Under NVSHMEM that is this rank's
// own buffer, which makes them symmetric addresses. A LocalCluster has no NVSHMEM, and copies
// instead.
#pragma once

#include "arch/ordering.cuh"
#include "core/piece.cuh"

namespace rdma {

#ifdef OVER_NVSHMEM

// The whole warp calls these two. A put returns before its source is read. After a quiet, the
// sources of all earlier puts may be overwritten.
__device__ void put(char* to, const char* from, i64 bytes, int peer);
__device__ void quiet();

// A signal follows this rank's earlier puts to that peer. The peer looks at it until it has the
// right value, and then acquires the data.
__device__ void signal(u64* word, u64 value, int peer);
__device__ u64 look_at(u64* word);
__device__ void acquire(u64* word, u64 least);

#else

__device__ inline void put(char* to, const char* from, i64 bytes, int) {
  using Stretch = Piece<8 * kLanes * sizeof(Vector), 8>;
  constexpr int kBytes = Stretch::kRowUnits * sizeof(Vector);
  i64 done = 0;
  for (Stretch stretch; done + kBytes <= bytes; done += kBytes) {
    stretch.load(from + done, 0);
    stretch.store(to + done, 0);
  }
  for (done += lane_id(); done < bytes; done += kLanes) to[done] = from[done];
}

__device__ inline void signal(u64* word, u64 value, int) { ptx::store_release_system(word, value); }
__device__ inline u64 look_at(u64* word) { return ptx::load_acquire_system(word); }
__device__ inline void acquire(u64*, u64) {}
__device__ inline void quiet() {}

#endif

}  // namespace rdma
