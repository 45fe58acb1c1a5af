// The slots that a relay handles in one wave: for each of its sources, the next kWaveTokens.
#pragma once

#include "common/nodes.cuh"

struct RelayedSlot {
  int source;
  int index;
};

// Lives in shared memory; the whole block calls build.
struct Wave {
  // slots_of(source) is a source's slots in all waves.
  template <class SlotsOf>
  __device__ void build(int rank, int number, SlotsOf slots_of) {
    if (warp_id() == 0) {
      RunningSum jobs;
      for (int base = 0; base < kRanks; base += kLanes) {
        const int source = base + lane_id();
        const int slots = source < kRanks && relays_for(rank, source) ? slots_of(source) : 0;
        const int left = clamp(slots, 0, kMaxTokens) - number * kWaveTokens;
        const int first = jobs.add(clamp(left, 0, kWaveTokens));
        if (source < kRanks) first_job_[source] = first;
      }
      if (lane_id() == 0) first_job_[kRanks] = jobs.total;
      if (lane_id() == 0) first_slot_ = number * kWaveTokens;
    }
    __syncthreads();
  }

  __device__ int size() const { return first_job_[kRanks]; }

  __device__ RelayedSlot operator[](int job) const {
    const int source = segment_of<kRanks>(first_job_, job);
    return {source, first_slot_ + job - first_job_[source]};
  }

 private:
  int first_job_[kRanks + 1];
  int first_slot_;
};
