// The rows of each local expert, as dispatch left them on the device, cut into tiles.
#pragma once

#include "core/warp.cuh"

// A dispatch's counts and offsets, which give each local expert a group of adjacent rows.
struct Groups {
  const int* counts;  // If this and the next are null, all rows are those of one expert.
  const int* offsets;
  int num_experts;
  int capacity;
};

// One expert's rows, and one of the tiles that they are cut into.
struct Group {
  int expert;
  Run rows;
  int tile;
};

// Not from the L1 cache, which may be stale before await_previous_kernel.
__device__ inline int fresh(const volatile int& word) { return word; }

// Of tile number `index`, counting through the experts. It has no rows if there is no such tile.
// The whole warp calls this.
template <int kTileRows>
__device__ Group find_group(const Groups& groups, int index) {
  if (!groups.counts)
    return index < ceil_div(groups.capacity, kTileRows) ? Group{0, {0, groups.capacity}, index}
                                                        : Group{};
  RunningSum tiles;
  for (int base = 0; base < groups.num_experts; base += kLanes) {
    const int expert = base + lane_id();
    int begin = 0;
    int count = 0;
    if (expert < groups.num_experts) {
      begin = clamp(fresh(groups.offsets[expert]), 0, groups.capacity);
      count = clamp(fresh(groups.counts[expert]), 0, groups.capacity - begin);
    }
    const int own = index - tiles.add(ceil_div(count, kTileRows));
    if (const u32 owner = lanes_where(in_range(own, ceil_div(count, kTileRows)))) {
      const int lane = first_lane(owner);
      return {base + lane,
              {from_lane(begin, lane), from_lane(begin + count, lane)},
              from_lane(own, lane)};
    }
  }
  return {};
}
