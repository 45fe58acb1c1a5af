// Where each arriving token belongs in the result, worked out from the sources' headers.
#pragma once

#include "stages/handle.cuh"
#include "stages/message.cuh"
#include "stages/row_layout.cuh"

// Lives in shared memory.
struct RowMap {
  // Source s fills rows [first_row[s][e], first_row[s + 1][e]) of local expert e.
  int first_row[kRanks + 1][kMostLocalExperts];
  // Arrivals are numbered by source, then by token. In the rank layout that number is the row.
  int first_arrival[kRanks + 1];
  int end_row;  // After the last expert and its padding.

  // The whole team calls this. A barrier must follow.
  template <class Team, class Consumer>
  __device__ void build(const RowLayout& layout, int local_experts, const Consumer& consumer) {
    // All but the first of each header.
    constexpr int kFields = sizeof(Header) / sizeof(int) - 1, kAll = kRanks * kFields;
    constexpr int kInFlight = smaller(4, ceil_div(kAll, Team::kThreads));
    for_each_step<kAll, kInFlight * Team::kThreads>(Team::thread(), kAll, [&](u32 first) {
      int loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 number = min(first + i * Team::kThreads, kAll - 1u);
        loaded[i] = consumer.header_field(number / kFields, 1 + number % kFields);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 number = first + i * Team::kThreads;
        if (number < kAll) keep(number / kFields, number % kFields - 1, loaded[i], local_experts);
      }
    });
    Team::sync();
    const int warp = Team::warp();
    if (warp == 0) place_experts(layout, local_experts);
    if (warp == Team::kWarps - 1) number_arrivals();
  }

  __device__ int num_arrivals() const { return first_arrival[kRanks]; }
  __device__ int rows_needed(const RowLayout& layout) const {
    return layout.is_by_rank() ? num_arrivals() : end_row;
  }

  __device__ int begin_of(int expert) const { return first_row[0][expert]; }
  __device__ int end_of(int expert) const { return first_row[kRanks][expert]; }

  __device__ bool holds_token(const RowLayout& layout, int row) const {
    if (layout.kind == kBatchedLayout) return row < end_of(u32(row) / kBatchRows);
    return row < end_of(segment_of<kMostLocalExperts>(first_row[0], row));
  }

  // These two are kNone for what the source's header did not announce.
  __device__ int row_of(int source, int local_expert, int position) const {
    if (!in_range(local_expert, kMostLocalExperts)) return kNone;
    const int row = first_row[source][local_expert] + position;
    return row < first_row[source + 1][local_expert] ? row : kNone;
  }

  __device__ int arrival_of(int source, int ordinal) const {
    const int first = first_arrival[source];
    return in_range(ordinal, first_arrival[source + 1] - first) ? first + ordinal : kNone;
  }

 private:
  // Counts come from a peer, so they are clamped.
  __device__ void keep(int source, int expert, int count, int local_experts) {
    int& entry = expert == kNone ? first_arrival[source] : first_row[source][expert];
    entry = expert < local_experts ? clamp(count, 0, kMaxTokens) : 0;
  }

  // These two replace the counts by their prefix sums.
  __device__ void place_experts(const RowLayout& layout, int local_experts) {
    RunningSum rows;
#pragma unroll 1
    for (int base = 0; base < kMostLocalExperts; base += kLanes) {
      const int expert = base + lane_id();
      int tokens = 0;
      if (expert < kMostLocalExperts) {
#pragma unroll 8
        for (int source = 0; source < kRanks; ++source) tokens += first_row[source][expert];
      }
      int row = rows.add(expert < local_experts ? layout.span_of(tokens) : 0);
      if (expert >= kMostLocalExperts) continue;
#pragma unroll 8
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
#pragma unroll 1
    for (int base = 0; base < kRanks; base += kLanes) {
      const int source = base + lane_id();
      const int first = arrivals.add(source < kRanks ? first_arrival[source] : 0);
      if (source < kRanks) first_arrival[source] = first;
    }
    if (lane_id() == 0) first_arrival[kRanks] = arrivals.total;
  }
};
