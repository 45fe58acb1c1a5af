// A handle's data: all that dispatch leaves behind for combine.
#pragma once

#include "placement.cuh"

// The host knows where the first two fields are.
struct alignas(16) RoutingSummary {
  int rows_needed;  // The capacity that would have held everything.
  int num_tokens;   // That this rank sent.
  int num_arrivals;
  u32 call;  // Of the dispatch. Later calls sign with it, so ranks find out if their handles
             // differ.

  __device__ int arrivals() const { return clamp(num_arrivals, 0, kRanks * kMaxTokens); }
};

// A token that came to this rank.
struct alignas(8) Arrival {
  int source;
  u16 token;
  u16 slot;

  __device__ bool is_valid() const {
    return in_range(source, kRanks) && token < kMaxTokens && slot < kMaxTokens;
  }
};

// One row of the result, and its weight in an arrival's sum.
struct alignas(8) Term {
  int row;  // Or kNone, or kDropped if the result had no room for it.
  float weight;
};
constexpr int kDropped = -2;

// A replay can meet a handle that no dispatch has filled, so combine range-checks what it reads.
struct Routing {
  char* base;

  __device__ RoutingSummary& summary() const { return *at<RoutingSummary>(0); }

  // This rank's tokens, [kMaxTokens, kTopK].
  __device__ int* experts() const { return at<int>(kRoutingExpertsOffset); }
  __device__ float* weights() const { return at<float>(kRoutingWeightsOffset); }
  __device__ int* replies() const { return at<int>(kRoutingRepliesOffset); }

  // For each source, how many tokens came from those before it.
  __device__ int* first_arrivals() const { return at<int>(kRoutingSourcesOffset); }

  // The tokens that came here, ordered by RowMap::arrival_in_turn, with kTopK terms each.
  __device__ Arrival* arrivals() const { return at<Arrival>(kRoutingArrivalsOffset); }
  __device__ Term* terms() const { return at<Term>(kRoutingTermsOffset); }

 private:
  template <class T>
  __device__ T* at(i64 offset) const {
    return reinterpret_cast<T*>(base + offset);
  }
};
