// Prefix sums over tokens, for every expert and every rank at once.
#pragma once

#include "common/nodes.cuh"
#include "common/placement.cuh"

// Tokens [begin, end).
struct Run {
  int begin;
  int end;

  // The parts follow one another, so the last one ends where this run does.
  __device__ Run part(int index, int size) const {
    return {min(begin + index * size, end), min(begin + (index + 1) * size, end)};
  }

  __device__ Run part_of_block() const {
    return part(blockIdx.x, ceil_div(end - begin, gridDim.x));
  }
};

// The top-k ids of a call.
struct Ids {
  const void* data;       // [rows, kTopK]
  const int* live_count;  // Null if all rows hold a token.
  int rows;
  int are_wide;  // int64, not int32.

  __device__ int asked_count() const { return live_count ? *live_count : rows; }
  __device__ int count() const { return clamp(asked_count(), 0, rows); }
  __device__ int row_bytes() const { return kTopK * (are_wide ? sizeof(i64) : sizeof(int)); }
  __device__ Run all() const { return {0, count()}; }

  __device__ i64 operator[](int entry) const {
    return are_wide ? static_cast<const i64*>(data)[entry] : static_cast<const int*>(data)[entry];
  }
};

// A bin is an expert, a rank or, if tokens are forwarded, a node.
constexpr int kBins = kExperts + kRanks + (kForward ? kNodes : 0);
__device__ inline int bin_of_rank(int rank) { return kExperts + rank; }
__device__ inline int bin_of_node(int node) { return kExperts + kRanks + node; }

// What count_runs found: for each run, the tokens in each bin. Null if it did not run.
struct RunCounts {
  int* counts;  // [runs, kBins]
  int runs;     // One for each block and wave of the send.
};

// A block slides a window over the tokens, and sets a bit for each token in each bin that the token
// chose. A token's position in a bin is then a count of bits: the same in whatever order the bits
// were set, and the same if a token chose the bin twice. Lives in shared memory.
struct Tally {
  static constexpr int kWords = kBins <= 2048 ? 4 : 1;
  static constexpr int kWindow = kWords * 32;

  int before[kBins];  // Tokens before the window.
  u32 marks[kWords][kBins];
  short experts[kWindow * kTopK];  // The window's ids, with kNone for all that are invalid.

  // The whole block calls this and the next four.
  __device__ void clear() {
#pragma unroll 1
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) restart(bin, 0);
    __syncthreads();
  }

  // Takes the first `runs` runs as counted.
  __device__ void skip(const RunCounts& counted, int runs) {
#pragma unroll 1
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      int count = 0;
#pragma unroll 16
      for (int run = 0; run < runs; ++run) count += counted.counts[run * kBins + bin];
      before[bin] = count;
    }
    __syncthreads();
  }

  __device__ void skip_to_end(const RunCounts& counted) {
    __syncthreads();
    clear();
    skip(counted, counted.runs);
  }

  // Calls visit(tokens) for each window of the run, with that window marked; and reject(token, id)
  // for each id that is neither an expert nor kNone.
  template <class Visit, class Reject>
  __device__ void sweep(const Ids& ids, Run run, Visit visit, Reject reject) {
#pragma unroll 1
    for (int first = run.begin; first < run.end; first += kWindow) {
      if (first > run.begin) slide();
      const Run window{first, min(first + kWindow, run.end)};
      mark(ids, window, reject);
      visit(window);
    }
  }

  __device__ void count(const Ids& ids, Run run) {
    sweep(ids, run, [](Run) {}, [](int, i64) {});
  }

  // How many tokens chose `bin` before the window's token number `token`.
  __device__ int position(int bin, int token) const {
    int count = before[bin];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int bits = clamp(token - word * 32, 0, 32);
      count += __popc(marks[word][bin] & u32((1ull << bits) - 1));
    }
    return count;
  }

  __device__ int total(int bin) const { return position(bin, kWindow); }

 private:
  template <class Reject>
  __device__ void mark(const Ids& ids, Run window, Reject reject) {
    constexpr int kRounds = ceil_div(kWindow * kTopK, kThreads);
    const int entries = (window.end - window.begin) * kTopK;
    i64 loaded[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int entry = round * kThreads + threadIdx.x;
      loaded[round] = entry < entries ? ids[window.begin * kTopK + entry] : kNone;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32 entry = round * kThreads + threadIdx.x;
      if (entry >= entries) break;
      const u32 token = entry / kTopK;
      const i64 id = loaded[round];
      const bool valid = u64(id) < kExperts;
      experts[entry] = valid ? id : kNone;
      if (valid) {
        atomicOr(&marks[token / 32][id], 1u << token % 32);
        atomicOr(&marks[token / 32][bin_of_rank(rank_of(id))], 1u << token % 32);
        if constexpr (kForward) {
          atomicOr(&marks[token / 32][bin_of_node(node_of(rank_of(id)))], 1u << token % 32);
        }
      } else if (id != kNone) {
        reject(window.begin + token, id);
      }
    }
    __syncthreads();
  }

  __device__ void slide() {
    __syncthreads();
#pragma unroll 1
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) restart(bin, total(bin));
    __syncthreads();
  }

  __device__ void restart(int bin, int count) {
    before[bin] = count;
#pragma unroll
    for (int word = 0; word < kWords; ++word) marks[word][bin] = 0;
  }
};
