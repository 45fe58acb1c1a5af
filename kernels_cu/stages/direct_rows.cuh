// Where a direct dispatch writes a token: straight to its row in each rank's result.
#pragma once

#include "stages/message.cuh"
#include "stages/numbering.cuh"
#include "stages/row_layout.cuh"

// Every rank's result.
struct Targets {
  const u64* results;  // [kRanks] addresses of x, as mapped here.
  i64 scales_offset;
  RowLayout layout;
};

// Lives in shared memory.
struct DirectRows {
  int first_rows[kDirect ? kBins : 1];  // For each bin, the row at which this rank's tokens start.
  char* results[kDirect ? kRanks : 1];

  // From all sources' headers, as each receiver's RowMap will. The whole team calls this.
  template <class Team, class Consumer>
  __device__ void build(const Targets& targets, int self, const Consumer& headers) {
    struct Count {
      int before_us = 0, total = 0;
    };
    const auto count_of = [&](int bin) {
      Count count;
#pragma unroll 8
      for (int source = 0; source < kRanks; ++source) {
        if (source == self) count.before_us = count.total;
        count.total += clamp(headers.header_field(source, field_of_bin(self, bin)), 0, kMaxTokens);
      }
      return count;
    };
#pragma unroll 1
    for (int rank = Team::warp(); rank < kRanks; rank += Team::kWarps) {
      if (lane_id() == 0) results[rank] = reinterpret_cast<char*>(targets.results[rank]);
      if (targets.layout.is_by_rank()) {
        if (lane_id() == 0) first_rows[bin_of_rank(rank)] = count_of(bin_of_rank(rank)).before_us;
        continue;
      }
      RunningSum rows;
#pragma unroll 1
      for (int base = 0; base < experts_on(rank); base += kLanes) {
        const bool is_expert = base + lane_id() < experts_on(rank);
        const int expert = first_expert_of(rank) + base + lane_id();
        const Count count = is_expert ? count_of(expert) : Count{};
        const int first = rows.add(is_expert ? targets.layout.span_of(count.total) : 0);
        if (is_expert) first_rows[expert] = first + count.before_us;
      }
    }
    Team::sync();
  }

  // The whole warp calls this, with a token's choices. For each rank that `is_sent` to, one lane
  // gets the first of the token's rows that fits. The receiver copies it from there to the others.
  __device__ int row_to_fill(const RowLayout& layout, const Numbered& choice, bool is_sent) const {
    const int rank = is_sent ? rank_of(choice.expert) : kNone;
    int row = kNone;
    if (is_sent) {
      row = layout.is_by_rank() ? first_rows[bin_of_rank(rank)] + choice.ordinal
                                : first_rows[choice.expert] + choice.position;
    }
    const u32 fitting = lanes_where(in_range(row, layout.capacity));
    return first_lane(lanes_sharing(rank) & fitting) == lane_id() ? row : kNone;
  }
};
