// A handle's data: all that dispatch leaves behind for combine.
#pragma once

#include "common/nodes.cuh"
#include "common/placement.cuh"
#include "exchange/cache.cuh"
#include "exchange/endpoint.cuh"

// The host knows where some of these are: see plan/sizes.py.
struct alignas(16) RoutingSummary {
  int rows_needed;  // The capacity that would have held everything.
  int num_tokens;   // That this rank sent.
  int num_arrivals;
  u32 call;  // Of the dispatch. Later calls sign with it, so ranks can tell that handles differ.
  u32 resets;
  // Names the dispatch that chose this routing, for those that repeat it to sign with.
  u32 origin;
  int rows_of_x;

  // The last bits of a dispatch's flag can carry a reason to lose its source, so these stay 0.
  __device__ static u32 origin_in(u32 call) { return call << 3; }

  __device__ int arrivals() const { return clamp(num_arrivals, 0, kRanks * kMaxTokens); }

  // None after a reset: a rank that was lost may never have got the tokens that went to it.
  __device__ int tokens_coming_home(const Endpoint& self, u32 resets_by_now, int rows) const {
    if (resets != resets_by_now) {
      if (threadIdx.x == 0) report_bad_input(self, kStaleHandle, 0);
      return 0;
    }
    if (threadIdx.x == 0 && num_tokens > rows) report_bad_input(self, kTooFewRows, num_tokens);
    return num_tokens;
  }
};
static_assert(sizeof(RoutingSummary) <= kRoutingExpertsOffset && kCutOff < 1 << 3);

// A slot of the message that a source sends to a rank; by default none.
struct Place {
  int number = kNone;

  __device__ static Place of(int rank, int slot) { return {rank * kMaxTokens + slot}; }
  __device__ bool is_valid() const { return in_range(number, kRanks * kMaxTokens); }
  __device__ int rank() const { return u32(number) / kMaxTokens; }
  __device__ int slot() const { return u32(number) % kMaxTokens; }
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
  union {
    float weight;
    int reply;  // With a reply per expert, where the home rank applies the weight.
  };
};
constexpr int kDropped = -2;

// What is here for one source: its arrivals, or with a reply per expert its replies.
struct alignas(8) Span {
  int first;
  int count;

  __device__ Span within(int end, int most) const {
    const int from = clamp(first, 0, end);
    return {from, clamp(count, 0, min(most, end - from))};
  }
};

// A replay can meet a handle that no dispatch has filled, so combine range-checks what it reads.
struct Routing {
  char* base;

  __device__ RoutingSummary& summary() const { return *at<RoutingSummary>(0); }

  // This rank's tokens, [kMaxTokens, kTopK].
  __device__ int* experts() const { return at<int>(kRoutingExpertsOffset); }
  __device__ float* weights() const { return at<float>(kRoutingWeightsOffset); }
  // The number of a Place; or with a reply per expert, counted from that expert's first reply.
  __device__ int* replies() const { return at<int>(kRoutingRepliesOffset); }
  __device__ int* first_replies() const { return at<int>(kRoutingFirstRepliesOffset); }

  __device__ Span* spans() const { return at<Span>(kRoutingSpansOffset); }

  // The tokens that came here, ordered by RowMap::arrival_in_turn, with kTopK terms each.
  __device__ Arrival* arrivals() const { return at<Arrival>(kRoutingArrivalsOffset); }
  __device__ Term* terms() const { return at<Term>(kRoutingTermsOffset); }

  // What a combine's send, or its receive, reads first.
  __device__ void prefetch_for_send(const Endpoint& self) const {
    prefetch_part(self, kRoutingSpansOffset, kRoutingParcelsOffset);
  }
  __device__ void prefetch_for_receive(const Endpoint& self) const {
    prefetch_part(self, kRoutingRepliesOffset, kRoutingArrivalsOffset);
  }

  // At a relay: the slots of each source's parcel, and the kTopK places to which each one went.
  __device__ int* parcel_slots() const { return at<int>(kRoutingParcelsOffset); }
  __device__ Place* forwarded(int relay, int source, int slot) const {
    const i64 number = client_index(relay, source) * kMaxTokens + slot;
    return at<Place>(kRoutingForwardedOffset) + number * kTopK;
  }

 private:
  // The first block is the first to start, so it asks for all of them.
  __device__ void prefetch_part(const Endpoint& self, i64 from_byte, i64 to_byte) const {
    prefetch_control(self);
    prefetch(base, 0, sizeof(RoutingSummary));
    if (blockIdx.x == 0) prefetch(base, from_byte, to_byte);
  }

  template <class T>
  __device__ T* at(i64 offset) const {
    return reinterpret_cast<T*>(base + offset);
  }
};
