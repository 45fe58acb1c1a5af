// One call as one of its kernels sees it, and the only way in which a kernel waits for a peer.
#pragma once

#include "common/ptx.cuh"
#include "exchange/endpoint.cuh"

// What a look at a flag or a signal can find, besides a reason to lose the peer.
constexpr int kHasCome = 0;
constexpr int kNotYet = -1;

// In place of a flag or a signal, from a rank that has given up waiting. Without it the late rank
// would spend a timeout on that one, and so be late for all the others.
constexpr u64 kFarewell = ~0ull;

// The call's number comes from device memory and never from the host: that is why a graph can be
// replayed at any point in any sequence of calls.
struct Call {
  const Endpoint& self;
  u32 call;
  u32 signature;  // What kind of call this is. All ranks must agree.

  __device__ int half() const { return call & 1; }
  __device__ char* own_buffer() const { return reinterpret_cast<char*>(self.state); }
  __device__ volatile Status& status() const { return *self.status; }

  __device__ static volatile State& state_in(char* buffer) {
    return *reinterpret_cast<State*>(buffer);
  }

  // Whether a flag or a signal was written in this call. One that was never written is 0.
  __device__ bool is_current(u64 word) const { return word >> 32 == call && word != 0; }

  __device__ bool has_lost(int peer) const { return !state_in(own_buffer()).buffer_of[peer]; }

  // Looks again until judge(seen) has a verdict, or the time is up. A peer that is spending its own
  // timeout on a third rank must not be lost along with that one. While that may be so, patience()
  // allows more timeouts than one, and the deadline stays half a timeout ahead.
  template <class Look, class Judge, class Patience>
  __device__ int await(int peer, int phase, u64 seen, Look look, Judge judge,
                       Patience patience) const {
    u64 start = 0;
    u64 waited = 0;
    u64 deadline = 0;
    int verdict;
    // A peer is given up only after a look that followed its deadline.
    for (int if_absent = kNotYet;; seen = look()) {
      verdict = seen == kFarewell ? kGaveUp : judge(seen);
      if (verdict == kNotYet) verdict = if_absent;
      if (verdict != kNotYet) break;

      const u64 now = ptx::nanoseconds();
      if (start == 0) start = now;
      waited = now - start;
      if (waited > self.timeout_ns / 2) {
        state_in(own_buffer()).held_up_in = call;
        deadline = max(deadline, min(waited + self.timeout_ns / 2, patience() * self.timeout_ns));
        if (waited > deadline) if_absent = kTimedOut;
      }
      if (waited > kLatencyNs) {
        if (status().cancelled) if_absent = kTimedOut;
        if (status().lost[peer] == kNamed) if_absent = kNamed;
        ptx::sleep(kNapNs);
      }
    }
    if (waited > 0 && blockIdx.x == 0) atomicAdd(waits() + phase * kRanks + peer, waited);
    return verdict;
  }

  // Later calls neither wait for this peer nor write to it.
  __device__ void lose(int peer, int reason, int phase) const {
    if (has_lost(peer)) return;
    // The host and other threads may look at any time, and do so in the opposite order.
    status().lost_in_call[peer] = call;
    status().lost_in_phase[peer] = phase;
    __threadfence_system();
    state_in(own_buffer()).buffer_of[peer] = nullptr;
    status().lost[peer] = reason;
    // Also pairs with the fence in Receive::confirm_reads.
    __threadfence_system();
    status().any_lost = 1;
  }

 private:
  // A wait longer than this is no longer about latency, and can afford to ask the host.
  static constexpr u64 kLatencyNs = 2'000'000;
  static constexpr u32 kNapNs = 20'000;

  // A statistic: nanoseconds, by phase and peer.
  __device__ u64* waits() const { return reinterpret_cast<u64*>(own_buffer() + kWaitsOffset); }
};

// What a call's kernels sign with.
struct Signature {
  const u32* dispatch;  // In a handle, what names the dispatch that this call follows; else null.
  u32 kind;

  __device__ u32 value() const { return kind + (dispatch ? *dispatch : 0); }
};
