// What the kernels tell the L2 cache. The aim is an inbox that never travels to memory and back:
// rows that pass through once are evicted first, and the inbox's are dropped when they are read.
#pragma once

#include "common/ptx.cuh"
#include "exchange/endpoint.cuh"

// The whole block asks for the start of a range, if there is an array: a line for each thread. This
// reads nothing, so it may precede await_previous_kernel.
__device__ inline void prefetch(const void* array, i64 from_byte, i64 to_byte) {
  const i64 byte = from_byte + threadIdx.x * kCacheLineBytes;
  if (array && byte < to_byte) ptx::prefetch(static_cast<const char*>(array) + byte);
}

// The state and the flags, which the experts' weights have pushed out since the last call.
__device__ inline void prefetch_control(const Endpoint& self) {
  prefetch(self.state, 0, kSignalsOffset);
}

// The whole warp drops the whole lines of a chunk that it has read, and that nobody will read
// again. The first kRows lanes each name a row of kBytes that starts on a line, or null.
template <int kBytes, int kChunkBytes, int kRows>
__device__ inline void discard_chunk(const char* row, int chunk) {
  static_assert(kChunkBytes % kCacheLineBytes == 0);
  constexpr int kLines = kChunkBytes / kCacheLineBytes;
  // Every lane's reads come first.
  __syncwarp();
#pragma unroll 2
  for (int base = 0; base < kRows * kLines; base += kLanes) {
    const u32 number = base + lane_id();
    const char* start = kRows == 1 ? row : from_lane(row, number / kLines);
    const int byte = chunk * kChunkBytes + number % kLines * kCacheLineBytes;
    if (number < kRows * kLines && start && byte + kCacheLineBytes <= kBytes) {
      ptx::discard_line(start + byte);
    }
  }
}
