// The rows of each local expert, as dispatch left them on the device, cut into tiles.
#pragma once

#include "core/warp.cuh"

struct Groups {
  const int* counts;  // If this and the next are null, all rows are those of one expert.
  const int* offsets;
  int num_experts;
  int capacity;
};

// Rows [first_row, first_row + num_rows) belong to `expert`.
struct RowTile {
  int expert;
  int first_row;
  int num_rows;
  bool is_whole_group;
};

// Tile number `index`, counting through the experts; it has no rows if there is no such tile.
// The whole warp calls this.
template <int kRows>
__device__ RowTile find_row_tile(const Groups& groups, int index) {
  if (!groups.counts) {
    const int first = min(i64(index) * kRows, i64(groups.capacity));
    return {0, first, min(groups.capacity - first, kRows), groups.capacity <= kRows};
  }
  RunningSum tiles;
  for (int base = 0; base < groups.num_experts; base += kLanes) {
    const int expert = base + lane_id();
    int begin = 0;
    int count = 0;
    if (expert < groups.num_experts) {
      begin = clamp(groups.offsets[expert], 0, groups.capacity);
      count = clamp(groups.counts[expert], 0, groups.capacity - begin);
    }
    const int own = index - tiles.add(ceil_div(count, kRows));
    if (const u32 owner = lanes_where(in_range(own, ceil_div(count, kRows)))) {
      const int lane = first_lane(owner);
      return {base + lane, from_lane(begin + own * kRows, lane),
              from_lane(min(count - own * kRows, kRows), lane), from_lane(count, lane) <= kRows};
    }
  }
  return {};
}
