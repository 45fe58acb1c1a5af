// One call as one of its kernels sees it, and the only way in which a kernel waits for a peer.
#pragma once

#include "endpoint.cuh"
#include "ptx.cuh"

// What a look at a flag or a signal can find, besides a reason to lose the peer.
constexpr int kHasCome = 0;
constexpr int kNotYet = -1;

// The call's number comes from device memory and never from the host: that is why a graph can be
// replayed at any point in any sequence of calls.
struct Call {
  const Endpoint& self;
  u32 call;
  u32 signature;  // What kind of call this is. All ranks must agree.

  __device__ int half() const { return call & 1; }
  __device__ char* own_buffer() const { return reinterpret_cast<char*>(self.state); }
  __device__ volatile Status& status() const { return *self.status; }

  // Whether a flag or a signal was written in this call. One that was never written is 0.
  __device__ bool is_current(u64 word) const { return word >> 32 == call && word != 0; }

  __device__ bool has_lost(int peer) const {
    return !static_cast<volatile State*>(self.state)->buffer_of[peer];
  }

  // Looks again until judge(seen) has a verdict or the time is up. False if the peer is then lost.
  template <class Look, class Judge>
  __device__ bool await(int peer, int phase, u64 timeout_ns, u64 seen, Look look,
                        Judge judge) const {
    for (u64 start = 0;; seen = look()) {
      const int verdict = judge(seen);
      if (verdict == kHasCome) return true;
      if (verdict != kNotYet) return lose(peer, verdict, phase);

      const u64 now = ptx::nanoseconds();
      if (start == 0) start = now;
      if (now - start > timeout_ns) return lose(peer, kTimedOut, phase);
      if (now - start > kPatienceNs) {
        if (status().cancelled) return lose(peer, kTimedOut, phase);
        ptx::sleep(kNapNs);
      }
    }
  }

  // Later calls neither wait for this peer nor write to it. Always false.
  __device__ bool lose(int peer, int reason, int phase) const {
    if (has_lost(peer)) return false;
    static_cast<volatile State*>(self.state)->buffer_of[peer] = nullptr;
    status().lost[peer] = reason;
    status().lost_in_call = call;
    status().lost_in_phase = phase;
    // The host polls `any_lost` and then reads the rest. See also Receive::confirm_reads.
    __threadfence_system();
    status().any_lost = 1;
    return false;
  }

 private:
  // A wait longer than this is no longer about latency, and can afford to ask the host.
  static constexpr u64 kPatienceNs = 2'000'000;
  static constexpr u32 kNapNs = 20'000;
};

// What a call's kernels sign with.
struct Signature {
  const u32* dispatch;  // The number of the dispatch that a combine follows, else null.
  u32 kind;

  __device__ u32 value() const { return kind + (dispatch ? *dispatch : 0); }
};

// Records input that a kernel had to skip, for the next check().
__device__ inline void report_bad_input(const Endpoint& self, int kind, i64 value) {
  self.status->bad_value = value;
  self.status->bad_input = kind;
}
