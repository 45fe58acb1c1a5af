// Prefix sums over tokens, for every expert and every rank at once.
#pragma once

#include "core/choices.cuh"
#include "core/shared_memory.cuh"
#include "core/team.cuh"

// A bin is an expert or a rank.
constexpr int kBins = kExperts + kRanks;
__device__ inline int bin_of_rank(int rank) { return kExperts + rank; }

// A team takes kTokens at a time, and sets a bit for each token in each bin that the token chose. A
// token's position in a bin is then a count of bits: the same in whatever order the bits were set,
// and the same if a token chose the bin twice. Lives in shared memory.
struct Tally {
  static constexpr int kTokens = given::kTallyTokens;
  static constexpr int kWords = kTokens / 32;

  int before[kBins];  // Tokens before those that are marked.
  u32 marks[kWords][kBins];
  // The marked tokens' ids, with kNone for all that are invalid.
  alignas(16) short experts[kTokens * kTopK];

  template <class Team>
  __device__ void clear() {
    Team::template for_each<kBins>(kBins, [&](int bin) { restart(bin, 0); });
    Team::sync();
  }

  // Calls reject(token, id) for each id that is neither an expert nor kNone. A barrier must follow.
  // It goes from the far end of the team, whose first warps may have rows to load.
  template <class Team, class Reject>
  __device__ void mark(const Ids& ids, Run tokens, Reject reject) {
    constexpr int kInFlight = smaller(4, ceil_div(kTokens * kTopK, Team::kThreads));
    const u32 entries = tokens.size() * kTopK;
    const int own = Team::kThreads - 1 - Team::thread();
    for_each_step<kTokens * kTopK, kInFlight * Team::kThreads>(own, entries, [&](u32 first) {
      i64 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = ids[tokens.begin * kTopK + min(first + i * Team::kThreads, entries - 1)];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 entry = first + i * Team::kThreads;
        if (entry >= entries) break;
        const u32 token = entry / kTopK;
        const bool is_valid = u64(loaded[i]) < kExperts;
        experts[entry] = is_valid ? loaded[i] : kNone;
        if (is_valid) {
          atomicOr(&marks[token / 32][loaded[i]], 1u << token % 32);
          atomicOr(&marks[token / 32][bin_of_rank(rank_of(loaded[i]))], 1u << token % 32);
        } else if (loaded[i] != kNone) {
          reject(tokens.begin + token, loaded[i]);
        }
      }
    });
  }

  // Calls visit(tokens) for each kTokens of the run, with those marked.
  template <class Team, class Visit, class Reject>
  __device__ void sweep(const Ids& ids, Run run, Visit visit, Reject reject) {
#pragma unroll 1
    for (int first = run.begin; first < run.end; first += kTokens) {
      if (first > run.begin) slide<Team>();
      const Run tokens{first, min(first + kTokens, run.end)};
      mark<Team>(ids, tokens, reject);
      Team::sync();
      visit(tokens);
    }
  }

  // How many tokens chose `bin` before the marked token number `token`.
  __device__ int position(int bin, int token) const {
    int count = before[bin];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      count += __popc(marks[word][bin] & lowest_bits(max(token - word * 32, 0)));
    }
    return count;
  }

  __device__ int total(int bin) const { return position(bin, kTokens); }

 private:
  template <class Team>
  __device__ void slide() {
    Team::sync();
    Team::template for_each<kBins>(kBins, [&](int bin) { restart(bin, total(bin)); });
    Team::sync();
  }

  __device__ void restart(int bin, int count) {
    before[bin] = count;
#pragma unroll
    for (int word = 0; word < kWords; ++word) marks[word][bin] = 0;
  }
};
