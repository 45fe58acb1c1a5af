// A warp copies one chunk of a row to several places: `start` begins to read it, and `finish`
// writes it to each address of the first kTopK lanes that is not null. Other work can go between.
#pragma once

#include "common/piece.cuh"

// Through the warp's registers.
template <int kBytes>
struct VectorCopy {
  static constexpr int kChunkBytes = Piece<kBytes, 4>::kPieceBytes;
  static constexpr int kChunks = Piece<kBytes, 4>::kPerRow;

  __device__ void follow_acquire() {}
  __device__ void start(const char* row, int chunk, bool = false) { piece_.load(row, chunk); }
  __device__ void finish(char* row, int chunk) {
    for_each_address<kTopK>(row, [&](char* to) { piece_.store(to, chunk); });
  }
  __device__ void precede_release() {}
  __device__ void precede_exit() {}

 private:
  Piece<kBytes, 4> piece_;
};

// Through a stage in shared memory, by the copy engine: a whole row is a few instructions, and
// far more bytes are in flight than registers could hold.
template <int kBytes>
struct BulkCopy {
  static constexpr int kChunkBytes = kStageBytes;
  static constexpr int kChunks = ceil_div(kBytes, kStageBytes);
  static_assert(kStageBytes == 0 || kWarps * (kStageBytes + sizeof(u64)) <= kSharedBytes);

  __device__ BulkCopy() {
    if (lane_id() == 0) ptx::init_bulk_barrier(barrier());
    __syncwarp();
  }

  // Between the wait for a peer and a barrier that precedes the first copy of what it sent. One
  // fence on that path orders the whole block, and the last warp is the one with time to spare.
  __device__ void follow_acquire() {
    if (warp_id() == kWarps - 1) ptx::fence_bulk_copies();
  }

  __device__ void start(const char* row, int chunk, bool evict_first = kEvictsLoads) {
    ptx::await_bulk_reads();
    // Now the stage is free of every lane's stores.
    __syncwarp();
    if (lane_id() == 0) {
      ptx::start_bulk_load(stage(), row + chunk * kStageBytes, bytes_of(chunk), barrier(),
                           evict_first);
    }
  }

  __device__ void finish(char* row, int chunk) {
    ptx::await_bulk_load(barrier(), loads_++ & 1);
    if (row)
      ptx::start_bulk_store(row + chunk * kStageBytes, stage(), bytes_of(chunk), kEvictsStores);
  }

  // Between the last copy and Send::publish, whose release covers only ordinary stores.
  __device__ void precede_release() {
    if (loads_ == 0) return;
    ptx::await_bulk_stores();
    ptx::fence_bulk_copies();
  }

  // The stage must outlive the stores that read it.
  __device__ void precede_exit() { ptx::await_bulk_stores(); }

 private:
  __device__ static int bytes_of(int chunk) {
    return min(kStageBytes, kBytes - chunk * kStageBytes);
  }
  __device__ static char* stage() { return ptx::dynamic_shared() + warp_id() * kStageBytes; }
  __device__ static u64* barrier() {
    return reinterpret_cast<u64*>(ptx::dynamic_shared() + kWarps * kStageBytes) + warp_id();
  }

  u32 loads_ = 0;
};

// The plan gives a kernel stages if the GPU has the engine and its rows are whole vectors.
template <int kBytes>
using RowCopy = typename Select<(kStageBytes > 0), BulkCopy<kBytes>, VectorCopy<kBytes>>::Type;
