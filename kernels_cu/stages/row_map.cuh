// Where each arriving token belongs in the result, worked out from the sources' headers.
#pragma once

#include "stages/handle.cuh"
#include "stages/message.cuh"
#include "stages/row_layout.cuh"

// Lives in shared memory.
struct RowMap {
  int first_row[kMostLocalExperts];
  int tokens_through[kRanks][kMostLocalExperts];  // For that expert, from sources 0 to s.
  // Arrivals are numbered by source, then by token. In the rank layout that number is the row.
  int first_arrival[kRanks + 1];
  int end_row;  // After the last expert and its padding.

  // The whole team calls this. A barrier must follow.
  template <class Team, class Consumer>
  __device__ void build(int warp, const RowLayout& layout, int local_experts,
                        const Consumer& headers) {
    if (warp == Team::kWarps - 1) number_arrivals(headers);
    if (warp == 0) place_experts(layout, local_experts, headers);
  }

  __device__ int num_arrivals() const { return first_arrival[kRanks]; }
  __device__ int arrivals_from(int source) const {
    return first_arrival[source + 1] - first_arrival[source];
  }
  __device__ int rows_needed(const RowLayout& layout) const {
    return layout.is_by_rank() ? num_arrivals() : end_row;
  }

  __device__ Run rows_of(int expert, int source) const {
    const int before = source > 0 ? tokens_through[source - 1][expert] : 0;
    return {first_row[expert] + before, first_row[expert] + tokens_through[source][expert]};
  }
  __device__ int tokens_of(int expert) const { return tokens_through[kRanks - 1][expert]; }
  __device__ int begin_of(int expert) const { return first_row[expert]; }
  __device__ int end_of(int expert) const { return rows_of(expert, kRanks - 1).end; }

  __device__ bool holds_token(const RowLayout& layout, int row) const {
    if (layout.kind == kBatchedLayout) return row < end_of(layout.batch_of(row));
    return row < end_of(segment_of<kMostLocalExperts>(first_row, row));
  }

  // These two are kNone for what the source's header did not announce.
  __device__ int row_of(int source, int local_expert, int position) const {
    const bool is_local = in_range(local_expert, kMostLocalExperts);
    const Run rows = rows_of(is_local ? local_expert : 0, source);
    return is_local && position < rows.size() ? rows.begin + position : kNone;
  }

  __device__ int arrival_of(int source, int ordinal) const {
    return in_range(ordinal, arrivals_from(source)) ? first_arrival[source] + ordinal : kNone;
  }

 private:
  // Counts come from a peer, so they are clamped.
  __device__ static int clamped(u32 count) { return min(count, u32(kMaxTokens)); }

  template <class Consumer>
  __device__ void place_experts(const RowLayout& layout, int local_experts,
                                const Consumer& headers) {
    constexpr int kInFlight = smaller(kRanks, 16);
    RunningSum rows;
#pragma unroll 1
    for (int base = 0; base < kMostLocalExperts; base += kLanes) {
      const int expert = base + lane_id();
      int tokens = 0;
#pragma unroll 1
      for (int first = 0; first < kRanks && expert < kMostLocalExperts; first += kInFlight) {
        int counts[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          counts[i] =
              clamped(headers.header_field(min(first + i, kRanks - 1), kFirstCountField + expert));
#pragma unroll
        for (int i = 0; i < kInFlight && first + i < kRanks; ++i) {
          tokens += expert < local_experts ? counts[i] : 0;
          tokens_through[first + i][expert] = tokens;
        }
      }
      const int row = rows.add(expert < local_experts ? layout.span_of(tokens) : 0);
      if (expert < kMostLocalExperts) first_row[expert] = row;
    }
    if (lane_id() == 0) end_row = rows.total;
  }

  template <class Consumer>
  __device__ void number_arrivals(const Consumer& headers) {
    RunningSum arrivals;
#pragma unroll 1
    for (int base = 0; base < kRanks; base += kLanes) {
      const int source = base + lane_id();
      const int field = source < kRanks ? headers.header_field(source, kSlotsField) : 0;
      const int first = arrivals.add(clamped(slots_in(field)));
      if (source < kRanks) first_arrival[source] = first;
    }
    if (lane_id() == 0) first_arrival[kRanks] = arrivals.total;
  }
};
