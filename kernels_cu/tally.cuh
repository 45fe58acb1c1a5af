// Prefix sums over tokens, for every expert and every rank at once.
#pragma once

#include "placement.cuh"

// The top-k ids of a call, int32 or int64.
struct Ids {
  const void* data;
  int are_wide;

  __device__ i64 operator[](int entry) const {
    return are_wide ? static_cast<const i64*>(data)[entry] : static_cast<const int*>(data)[entry];
  }
};

// A bin is an expert or a rank.
constexpr int kBins = kExperts + kRanks;
__device__ inline int bin_of_rank(int rank) { return kExperts + rank; }

// A block slides a window over the tokens, and sets a bit for each token in each bin that the token
// chose. A token's position in a bin is then a count of bits: the same in whatever order the bits
// were set, and the same if a token chose the bin twice. Lives in shared memory; the whole block
// calls clear, mark and slide.
struct Tally {
  static constexpr int kWords = kBins <= 2048 ? 4 : 1;
  static constexpr int kWindow = kWords * 32;

  int before[kBins];  // Tokens in earlier windows.
  u32 marks[kWords][kBins];
  short experts[kWindow * kTopK];  // The window's ids, with kNone for all that are invalid.

  __device__ void clear() {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) restart(bin, 0);
    __syncthreads();
  }

  // Calls reject(id) for each id that is neither an expert nor kNone.
  template <class Reject>
  __device__ void mark(const Ids& ids, int first_token, int num_tokens, Reject reject) {
    const int entries = min(num_tokens - first_token, kWindow) * kTopK;
    for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
      const i64 id = ids[first_token * kTopK + entry];
      const bool valid = id >= 0 && id < kExperts;
      experts[entry] = valid ? id : kNone;
      if (valid) {
        const int token = entry / kTopK;
        atomicOr(&marks[token / 32][id], 1u << token % 32);
        atomicOr(&marks[token / 32][bin_of_rank(rank_of(id))], 1u << token % 32);
      } else if (id != kNone) {
        reject(id);
      }
    }
    __syncthreads();
  }

  __device__ void slide() {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) restart(bin, total(bin));
    __syncthreads();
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
  __device__ void restart(int bin, int count) {
    before[bin] = count;
#pragma unroll
    for (int word = 0; word < kWords; ++word) marks[word][bin] = 0;
  }
};
