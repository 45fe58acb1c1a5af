// A handle's data: all that a dispatch leaves behind for a combine.
//
// A replay can meet a handle that no dispatch has filled, so a combine range-checks what it reads.
#pragma once

#include "core/tally.cuh"
#include "protocol/link.cuh"

// The host knows where some of these are: see plan/sizes.py.
struct Summary {
  int rows_needed;  // The capacity that would have held everything.
  int num_tokens;   // That this rank sent.
  int rows_of_x;
  u32 call;    // Of the dispatch. Later calls sign with it, so ranks can tell that handles differ.
  u32 origin;  // The dispatch that chose this routing, for those that repeat it to sign with.
  u32 resets;
};

// One row of the result, and its weight in a token's sum.
struct alignas(8) Term {
  int row;  // Or kNone, or kDropped if the result had no room for it.
  float weight;
};
constexpr int kDropped = -2;

// A token that came to this rank.
struct Arrival {
  int source;
  short tag;   // 0 if it did not come after all.
  short rows;  // The terms that are not kNone.
  Term terms[kTopK];
};

// The arrivals of one token number, from all sources.
struct alignas(8) Span {
  int first;
  int count;
};

// Tokens numbered below this are dense: they have an Arrival for every source, which a short call
// finds without a lookup. Later ones have a Span of only those that came, so that a handle is no
// larger than its result needs.
constexpr int kDenseTokens = given::kDenseTokens;
constexpr int kDenseArrivals = kDenseTokens * kRanks;

// The start of a handle, whose size does not depend on the number of tokens.
struct HandleData {
  Summary summary;
  int tokens_from[kRanks];  // Each source's tokens, for whichever rank.
  int first_arrival[kRanks];
  int totals[kBins];  // Of this rank's own tokens.
};
static_assert(sizeof(HandleData) == given::kHandleHeadBytes && sizeof(Arrival) == 8 + 8 * kTopK);

// Its parts lie in one array, and are as long as the call's limits need.
struct Handle {
  HandleData* data;
  int* experts;  // These four have an entry for each choice of this rank's own tokens.
  float* weights;
  int* positions;  // Among this rank's tokens for that expert.
  int* ordinals;   // Among those for that expert's rank.
  Span* spans;     // [most_tokens]
  Arrival* arrivals;
  int most_tokens;  // Of any rank.
  int most_arrivals;

  __device__ HandleData* operator->() const { return data; }
  __device__ static bool is_dense(int token) {
    return kMaxTokens <= kDenseTokens || token < kDenseTokens;
  }
  __device__ static int dense_index(int source, int token) { return token * kRanks + source; }

  // The index of that arrival, or kNone. One of a dense token may have a tag of 0.
  __device__ int find(int source, int token) const {
    if (is_dense(token)) return dense_index(source, token);
    const Span span = spans[token];
    const int first = clamp(span.first, 0, most_arrivals);
    const int end = first + clamp(span.count, 0, min(kRanks, most_arrivals - first));
    int found = kNone;
#pragma unroll 8
    for (int index = first; index < end; ++index) {
      if (arrivals[index].source == source) found = index;
    }
    return found;
  }
};
