// A warp copies one chunk of a row to several places: `start` begins to read it, and `finish`
// writes it to each address of the first kTopK lanes that is not null. Other work can go between.
// With `evict_first`, those bytes are the first to leave the L2 cache again.
#pragma once

#include "arch/tma.cuh"
#include "core/piece.cuh"
#include "core/placement.cuh"

// Through the warp's registers.
template <int kBytes>
struct VectorCopy {
  // A chunk is whole cache lines. With 7 units, rows of 7168 bytes are also whole chunks.
  using Chunk = Piece<kBytes, kBytes % 4 == 0 ? 7 : 8>;
  static constexpr int kChunks = Chunk::kPerRow;
  static constexpr bool kUsesTma = false;
  struct Shared {};

  __device__ VectorCopy(Shared&) {}

  __device__ void start(const char* row, int chunk, bool) { piece_.load(row, chunk); }
  __device__ void finish(char* row, int chunk, bool) {
    for_each_address(row, [&](char* to) { piece_.store(to, chunk); });
  }
  __device__ void precede_release() {}

 private:
  Chunk piece_;
};

// Through a stage in shared memory, by the TMA: a whole row is a few instructions, and far more
// bytes are in flight than registers could hold.
template <class Team, int kBytes, int kMostStageBytes>
struct TmaCopy {
  static constexpr int kChunks = ceil_div(kBytes, kMostStageBytes);
  static constexpr int kChunkBytes = round_up(ceil_div(kBytes, kChunks), kCacheLineBytes);
  static constexpr bool kUsesTma = true;

  // Whole cache lines, so that the next team's stages start on one too.
  struct alignas(16) Shared {
    char stages[larger(Team::kWarps, 1)][kChunkBytes];
    u64 barriers[round_up(larger(Team::kWarps, 1), kCacheLineBytes / sizeof(u64))];
  };

  __device__ TmaCopy(Shared& shared) {
    const int warp = Team::warp();
    stage_ = shared.stages[warp];
    barrier_ = &shared.barriers[warp];
    if (lane_id() == 0) ptx::init_bulk_barrier(barrier_);
    __syncwarp();
  }

  __device__ void start(const char* row, int chunk, bool evict_first) {
    ptx::await_bulk_reads();
    // Now the stage is free of every lane's stores.
    __syncwarp();
    if (lane_id() != 0) return;
    ptx::start_bulk_load(stage_, row + chunk * kChunkBytes, bytes_of(chunk), barrier_, evict_first);
  }

  __device__ void finish(char* row, int chunk, bool evict_first) {
    ptx::await_bulk_load(barrier_, loads_++ & 1);
    if (row) ptx::start_bulk_store(row + chunk * kChunkBytes, stage_, bytes_of(chunk), evict_first);
  }

  // Between the last copy and a flag, whose release covers only ordinary stores.
  __device__ void precede_release() {
    if (loads_ == 0) return;
    ptx::await_bulk_stores();
    ptx::fence_bulk_copies();
  }

 private:
  __device__ static int bytes_of(int chunk) {
    return min(kChunkBytes, kBytes - chunk * kChunkBytes);
  }

  char* stage_;
  u64* barrier_;
  u32 loads_ = 0;
};

// Each warp's shared memory for the TMA, at most. It is 0 on a GPU that has none.
constexpr int kStageBytes = given::kStageBytes;

template <class Team, int kBytes>
using RowCopy = typename Select<(kStageBytes > 0 && kBytes % sizeof(Vector) == 0),
                                TmaCopy<Team, kBytes, kStageBytes>, VectorCopy<kBytes>>::Type;
