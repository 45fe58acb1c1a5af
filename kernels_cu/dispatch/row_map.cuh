// Where each arriving token belongs in the result, worked out from the sources' headers.
#pragma once

#include "dispatch/message.cuh"
#include "dispatch/row_layout.cuh"

// Lives in shared memory; the whole block calls build.
struct RowMap {
  // Source s fills rows [first_row[s][e], first_row[s + 1][e]) of local expert e.
  int first_row[kRanks + 1][kMostLocalExperts];
  // Arrivals are numbered by source, then by slot. In the rank layout that number is the row.
  int first_arrival[kRanks + 1];
  int end_row;  // After the last expert and its padding.
  bool keeps_rows[kRanks];

  // header_of(source) is null for a source that sent nothing.
  template <class HeaderOf>
  __device__ void build(const RowLayout& layout, int local_experts, HeaderOf header_of) {
    // Counts come from a peer, so they are clamped to what a mailbox can hold.
    constexpr int kFields = kMostLocalExperts + 1;
#pragma unroll 1
    for (int field = threadIdx.x; field < kRanks * kFields; field += kThreads) {
      const int source = field / kFields;
      const int expert = field % kFields;
      const Header* header = header_of(source);
      int count = 0;
      if (header && (expert < local_experts || expert == kMostLocalExperts)) {
        count = *(expert < local_experts ? &header->tokens_per_expert[expert] : &header->num_slots);
      }
      if (expert == kMostLocalExperts) keeps_rows[source] = header && header->keeps_rows;
      int& entry = expert < kMostLocalExperts ? first_row[source][expert] : first_arrival[source];
      entry = clamp(count, 0, kMaxTokens);
    }
    __syncthreads();
    if (warp_id() == 0) place_experts(layout, local_experts);
    if (warp_id() == kWarps - 1) number_arrivals();
    __syncthreads();
  }

  __device__ int num_arrivals() const { return first_arrival[kRanks]; }

  // The arrivals in an order that takes turns among the sources. In their own order, all ranks
  // would use one rank's link at the same time.
  __device__ int arrival_in_turn(u32 turn) const {
    const u32 stretch = u32(num_arrivals()) / kRanks;
    return turn < stretch * kRanks ? turn % kRanks * stretch + turn / kRanks : turn;
  }

  __device__ int source_of(int arrival) const { return segment_of<kRanks>(first_arrival, arrival); }

  __device__ bool any_keeps_rows() const {
    bool any = false;
    for (int source = lane_id(); source < kRanks; source += kLanes) any |= keeps_rows[source];
    return lanes_where(any);
  }

  __device__ int rows_from(int source) const {
    int rows = 0;
#pragma unroll 1
    for (int expert = 0; expert < kMostLocalExperts; ++expert) {
      rows += first_row[source + 1][expert] - first_row[source][expert];
    }
    return rows;
  }

  __device__ int begin_of(int expert) const { return first_row[0][expert]; }
  __device__ int end_of(int expert) const { return first_row[kRanks][expert]; }

  __device__ bool holds_token(const RowLayout& layout, int row) const {
    if (layout.kind == kBatchedLayout) return row < end_of(u32(row) / kBatchRows);
    return row < end_of(segment_of<kMostLocalExperts>(first_row[0], row));
  }

  // kNone unless the choice is one that the source's header announced.
  __device__ int row_of(int source, const Choice& choice) const {
    if (!in_range(choice.local_expert, kMostLocalExperts)) return kNone;
    const int row = first_row[source][choice.local_expert] + choice.position;
    return row < first_row[source + 1][choice.local_expert] ? row : kNone;
  }

 private:
  // These two replace the counts by their prefix sums.
  __device__ void place_experts(const RowLayout& layout, int local_experts) {
    RunningSum rows;
#pragma unroll 1
    for (int base = 0; base < kMostLocalExperts; base += kLanes) {
      const int expert = base + lane_id();
      int tokens = 0;
      if (expert < kMostLocalExperts) {
        for (int source = 0; source < kRanks; ++source) tokens += first_row[source][expert];
      }
      int row = rows.add(expert < local_experts ? layout.span_of(tokens) : 0);
      if (expert >= kMostLocalExperts) continue;
      for (int source = 0; source < kRanks; ++source) {
        const int count = first_row[source][expert];
        first_row[source][expert] = row;
        row += count;
      }
      first_row[kRanks][expert] = row;
    }
    if (lane_id() == 0) end_row = rows.total;
  }

  __device__ void number_arrivals() {
    RunningSum arrivals;
    for (int base = 0; base < kRanks; base += kLanes) {
      const int source = base + lane_id();
      const int first = arrivals.add(source < kRanks ? first_arrival[source] : 0);
      if (source < kRanks) first_arrival[source] = first;
    }
    if (lane_id() == 0) first_arrival[kRanks] = arrivals.total;
  }
};
