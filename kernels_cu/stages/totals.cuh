// The counts of a dispatch in the forms that DeepEP's callers read. Any of the arrays may be null.
#pragma once

#include "stages/row_map.cuh"

constexpr bool kWritesTotals = given::kWritesTotals;

struct Totals {
  int* load;           // [local experts], to which each one's tokens are added.
  int* source_ends;    // [kRanks]: the running sum of the sources' tokens.
  int* source_matrix;  // [kRanks, kRanks]: that sum in this rank's column, and zeros.
  int* expert_ends;    // [local experts]: the running sum of their rows.
  i64* source_runs;    // [local experts, kRanks]: a source's rows, as `first << 32 | count`.
  int alignment;       // To which `expert_ends` pads each expert's rows, even in the rank layout.
};

// What the host needs to size a result. It lies in host memory.
struct Counted {
  int arrivals;
  int columns;  // The most choices that a rank with tokens has.
  int tokens_per_expert[kMostLocalExperts];
};

// One warp calls this.
__device__ inline void write_expert_totals(const Totals& totals, const RowMap& map, bool by_rank,
                                           int local_experts) {
  RunningSum aligned;
#pragma unroll 1
  for (int expert = lane_id(); expert < round_up(local_experts, kLanes); expert += kLanes) {
    const bool is_expert = expert < local_experts;
    const int tokens = is_expert ? map.tokens_of(expert) : 0;
    const int rows = round_up(tokens, totals.alignment);
    const int end = aligned.add(rows) + (by_rank ? rows : tokens);
    if (is_expert && totals.load) atomicAdd(&totals.load[expert], tokens);
    if (is_expert && totals.expert_ends) totals.expert_ends[expert] = end;
  }
}

// All blocks' teams call this.
template <class Team>
__device__ inline void write_source_totals(const Totals& totals, const RowMap& map, int self,
                                           int local_experts) {
  const int runs = totals.source_runs ? local_experts * kRanks : 0;
  const int matrix = totals.source_matrix ? kRanks * kRanks : 0;
#pragma unroll 1
  for (int i = Team::thread() + blockIdx.x * Team::kThreads; i < max(max(runs, matrix), kRanks);
       i += Team::grid_threads()) {
    const int row = i / kRanks, column = i % kRanks;
    if (i < runs) {
      const Run rows = map.rows_of(row, column);
      totals.source_runs[i] = i64(rows.begin - map.begin_of(row)) << 32 | rows.size();
    }
    if (i < matrix) totals.source_matrix[i] = column == self ? map.first_arrival[row + 1] : 0;
    if (i < kRanks && totals.source_ends) totals.source_ends[i] = map.first_arrival[i + 1];
  }
}

// One warp calls this.
template <class Consumer>
__device__ inline void report_counts(Counted& counted, const RowMap& map, const Consumer& headers) {
  int columns = 0;
  for_each_lane<kRanks>(kRanks, [&](int source) {
    columns = max(columns, columns_in(headers.header_field(source, kSlotsField)));
  });
  columns = __reduce_max_sync(kWholeWarp, columns);
  for_each_lane<kMostLocalExperts>(kMostLocalExperts, [&](int expert) {
    counted.tokens_per_expert[expert] = map.tokens_of(expert);
  });
  if (lane_id() != 0) return;
  counted.arrivals = map.num_arrivals();
  counted.columns = columns;
}
