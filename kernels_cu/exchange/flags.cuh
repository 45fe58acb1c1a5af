// Every flag among neighbours, and its fences. network.cuh has the puts and signals, and
// docs/protocol.md the argument.
#pragma once

#include "common/nodes.cuh"
#include "exchange/call.cuh"

struct Flags : Call {
  __device__ u64 flag_value() const { return u64(call) << 32 | signature; }

  __device__ static u64* flags_in(char* buffer) {
    return reinterpret_cast<u64*>(buffer + kFlagsOffset);
  }

  __device__ u64* flag_in(char* buffer, int source) const {
    return flags_in(buffer) + half() * kRanks + source;
  }

  // Warp 0 calls this after a barrier. True in the block that is the last of its grid to do so.
  __device__ bool is_last_block() const {
    // Releases this block's stores to the last block, and there acquires those of all others.
    const u32 last = gridDim.x - 1;
    u32 finished = 0;
    if (last > 0 && lane_id() == 0) {
      finished = ptx::count_acquire_release(&self.state->finished_blocks, last);
    }
    if (from_lane(finished, 0) != last) return false;
    __syncwarp();
    return true;
  }

  // A release covers all that its thread has acquired, so in the last block it covers the whole
  // grid. It pairs with the acquire in `look_at`. A dispatch's flag may carry a reason to lose
  // `source` instead.
  __device__ void raise_flag(char* buffer, int source, int reason = kHasCome) const {
    ptx::store_release_system(flag_in(buffer, source), flag_value() ^ reason);
  }

  __device__ static u64 look_at(const u64* flag) { return ptx::load_acquire_system(flag); }

  // `seen` is a first look at the flag. This and the next are false if the peer is then lost.
  __device__ bool await_neighbour(char* buffer, int peer, int phase, u64 seen) const {
    const int verdict = await(
        peer, phase, seen, [&] { return look_at(flag_in(own_buffer(), peer)); },
        [&](u64 word) { return judge(word, phase); },
        [&] { return state_in(buffer).held_up_in == call - 1 ? 2 : 1; });
    if (verdict == kHasCome) return true;
    lose(peer, verdict, phase);
    for (int half = 0; (verdict == kTimedOut || verdict == kCutOff) && half < 2; ++half) {
      ptx::store_release_system(flags_in(buffer) + half * kRanks + self.rank, kFarewell);
    }
    return false;
  }

  __device__ bool await_forwarded(int source, u64 seen) const {
    const int relay = relay_for(source, node_of(self.rank));
    bool has_heard = false;
    const auto judge_relay = [&](u64 word) {
      const int verdict = judge(word, kDispatch);
      has_heard = verdict != kNotYet;
      return !has_heard && has_lost(relay) ? kCutOff : verdict;
    };
    // A relay that works has a verdict on each of its sources after two timeouts.
    int verdict = await(
        source, kDispatch, seen, [&] { return look_at(flag_in(own_buffer(), source)); },
        judge_relay, [] { return 3; });
    if (verdict == kHasCome) return true;
    if (verdict == kTimedOut && !has_heard) {
      lose(relay, kTimedOut, kDispatch);
      verdict = kCutOff;
    }
    lose(source, verdict, kDispatch);
    return false;
  }

 private:
  __device__ int judge(u64 word, int phase) const {
    const u64 difference = word ^ flag_value();
    if (difference == 0) return kHasCome;
    if (phase == kDispatch && difference <= kCutOff) return difference;
    return is_current(word) ? kOtherCall : kNotYet;
  }
};
