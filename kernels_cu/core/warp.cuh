// Helpers for a warp that works as one.
#pragma once

#include "arch/types.cuh"

constexpr int kLanes = 32;
constexpr u32 kWholeWarp = 0xffffffffu;

__device__ constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
__device__ constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }
__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
__device__ inline int floor_log2(int value) { return 31 - __clz(value); }
__device__ inline int ceil_log2(int value) { return 32 - __clz(value - 1); }
__device__ inline int clamp(int value, int low, int high) { return min(max(value, low), high); }
__device__ inline bool in_range(int index, int size) { return u32(index) < u32(size); }

__device__ inline int lane_id() { return threadIdx.x % kLanes; }

// A loop that is never unrolled, and is no loop at all if `count`, at most kMost, needs one pass.
// Short calls run most code once, so their time goes with the number of instructions to fetch.
template <int kMost, int kStep, class Visit>
__device__ inline void for_each_step(int first, int count, Visit visit) {
  if constexpr (kMost <= kStep) {
    if (first < count) visit(first);
  } else {
#pragma unroll 1
    for (int index = first; index < count; index += kStep) visit(index);
  }
}

template <int kMost, class Visit>
__device__ inline void for_each_lane(int count, Visit visit) {
  for_each_step<kMost, kLanes>(lane_id(), count, visit);
}

__device__ inline u32 lanes_where(bool condition) { return __ballot_sync(kWholeWarp, condition); }
__device__ inline u32 lanes_sharing(int value) { return __match_any_sync(kWholeWarp, value); }
__device__ inline int first_lane(u32 lanes) { return __ffs(lanes) - 1; }
__device__ inline u32 without_first(u32 lanes) { return lanes & (lanes - 1); }
// All of them, for a count of 32 or more.
__device__ inline u32 lowest_bits(u32 count) { return __funnelshift_lc(~0u, 0, count); }
__device__ inline int count_below(u32 lanes, int lane) {
  return __popc(lanes & ((1u << lane) - 1));
}

// The lane of the set bit number `index`.
__device__ inline int nth_lane(u32 lanes, int index) {
  return first_lane(lanes & lanes_where(count_below(lanes, lane_id()) == index));
}

template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl_sync(kWholeWarp, value, lane);
}

template <class T>
__device__ inline T* from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(from_lane(reinterpret_cast<u64>(pointer), lane));
}

// Over each run of kWidth lanes. NaNs are left out.
template <int kWidth>
__device__ inline float largest_among(float value) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2)
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

// The same for kCount values at once, of which a lane gets number `lane % kCount`. In each step it
// hands half of its values over, so that all take few more shuffles than one.
template <int kWidth, int kCount>
__device__ inline float one_of_largest_among(float (&values)[kCount]) {
#pragma unroll
  for (int step = 1; step < kWidth; step *= 2) {
    const bool keeps_odd = lane_id() & step;
#pragma unroll
    for (int i = 0; i < larger(kCount / step / 2, 1); ++i) {
      const float even = values[2 * i], odd = values[2 * i + (step < kCount)];
      const float theirs = __shfl_xor_sync(kWholeWarp, keeps_odd ? even : odd, step);
      values[i] = fmaxf(keeps_odd ? odd : even, theirs);
    }
  }
  return values[0];
}

__device__ inline float sum_of_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// The whole warp calls visit(value) with that of each lane that `has_one`, in lane order.
template <class T, class Visit>
__device__ inline void for_each_of_lanes(T value, bool has_one, Visit visit) {
#pragma unroll 1
  for (u32 lanes = lanes_where(has_one); lanes; lanes = without_first(lanes))
    visit(from_lane(value, first_lane(lanes)));
}

template <class T, class Visit>
__device__ inline void for_each_address(T* address, Visit visit) {
  for_each_of_lanes(address, address != nullptr, visit);
}

template <bool kCondition, class IfTrue, class IfFalse>
struct Select {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Select<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

// An exclusive prefix sum that a warp feeds 32 values at a time.
struct RunningSum {
  int total = 0;

  // Returns the sum of everything before this lane's value.
  __device__ int add(int value) {
    int through = value;
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      const int below = __shfl_up_sync(kWholeWarp, through, step);
      if (lane_id() >= step) through += below;
    }
    const int before = total + through - value;
    total += from_lane(through, kLanes - 1);
    return before;
  }
};

// The last index whose start is at most `position`. `starts` must not decrease.
template <int kSize>
__device__ inline int segment_of(const int* starts, int position) {
  int index = 0;
#pragma unroll
  for (int size = kSize; size > 1; size -= size / 2) {
    if (starts[index + size / 2] <= position) index += size / 2;
  }
  return index;
}

// The numbers [begin, end), of tokens or of links.
struct Run {
  int begin;
  int end;

  __device__ int size() const { return end - begin; }
  __device__ bool has(int number) const { return in_range(number - begin, size()); }

  // The parts follow one another, so the last one ends where this run does.
  __device__ Run part(int index, int length) const {
    return {min(begin + index * length, end), min(begin + (index + 1) * length, end)};
  }

  __device__ Run part_of_block() const {
    return part(blockIdx.x, (size() + gridDim.x - 1) / gridDim.x);
  }
};

// The whole warp calls this, with numbers that are not negative.
template <int kMost>
__device__ inline int largest_of(const int (&numbers)[kMost], int count = kMost) {
  int largest = 0;
  for_each_lane<kMost>(count, [&](int index) { largest = max(largest, numbers[index]); });
  return __reduce_max_sync(kWholeWarp, largest);
}
