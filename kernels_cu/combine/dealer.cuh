// Deals a send's jobs 0, 1, 2, ... to the warps of the grid.
#pragma once

#include "exchange/endpoint.cuh"

// The first rounds are fixed, which costs nothing. In a long send SMs drift apart, and memory is
// faster if they stay close: there a warp asks for the next kHand jobs when it is ready for them.
template <int kHand>
struct Dealer {
  u64 job = grid_warp_id();

  // The whole warp calls this.
  __device__ void advance(const Endpoint& self) {
    if (++round_ < kFixedRounds) {
      job += grid_warps();
    } else if ((round_ - kFixedRounds) % kHand != 0) {
      ++job;
    } else {
      const u32 hand = lane_id() == 0 ? atomicAdd(&self.state->hands_dealt, 1u) : 0;
      job = kFixedRounds * grid_warps() + u64(from_lane(hand, 0)) * kHand;
    }
  }

 private:
  u32 round_ = 0;
};
