// The exchange between ranks: every flag, and its fences. docs/protocol.md has the argument.
#pragma once

#include "endpoint.cuh"
#include "ptx.cuh"

// One call, as one of its kernels sees it. The call's number comes from device memory and never
// from the host: that is why a graph can be replayed at any point in any sequence of calls.
struct Exchange {
  const Endpoint& self;
  u32 call;
  u32 signature;  // What kind of call this is. All ranks must agree.

  __device__ int half() const { return call & 1; }
  __device__ u64 flag_value() const { return u64(call) << 32 | signature; }

  __device__ static u64* flags_in(char* buffer) {
    return reinterpret_cast<u64*>(buffer + kFlagsOffset);
  }

  __device__ u64* flag_in(char* buffer, int source) const {
    return flags_in(buffer) + half() * kRanks + source;
  }

  __device__ char* mailbox_in(char* buffer, int mailbox) const {
    return buffer + kInboxOffset + (half() * kMailboxes + mailbox) * i64(kMailboxBytes);
  }

  __device__ char* own_buffer() const { return reinterpret_cast<char*>(self.state); }
};

struct Send : Exchange {
  __device__ Send(const Endpoint& self, u32 signature)
      : Exchange{self, self.state->call + 1, signature} {}

  // Null for a lost peer: it may be any number of calls behind, and still reading this half.
  __device__ char* mailbox_at(int peer, int mailbox) const {
    char* buffer = self.state->buffer_of[peer];
    return buffer ? mailbox_in(buffer, mailbox) : nullptr;
  }

  // Every thread calls this after its last store. The last block signals all peers, idle or not.
  __device__ void publish() const {
    // Orders the block's stores before its count.
    __syncthreads();
    if (warp_id() != 0) return;

    // Loaded here, so that no load stands between the two fences.
    char* buffers[ceil_div(kRanks, kLanes)];
#pragma unroll
    for (int base = 0; base < kRanks; base += kLanes) {
      const int peer = base + lane_id();
      buffers[base / kLanes] = peer < kRanks ? self.state->buffer_of[peer] : nullptr;
    }

    // Releases this block's stores to the last block, and there acquires those of all others.
    const u32 last = gridDim.x - 1;
    u32 finished = 0;
    if (last > 0 && lane_id() == 0) {
      finished = ptx::count_acquire_release(&self.state->finished_blocks, last);
    }
    if (from_lane(finished, 0) != last) return;
    __syncwarp();

    // A release covers all that its thread has acquired, so this one covers the whole grid.
    // It pairs with the acquire in Receive::look_at.
#pragma unroll
    for (char* buffer : buffers) {
      if (buffer) ptx::store_release_system(flag_in(buffer, self.rank), flag_value());
    }
    // Every block was done with these before it counted itself.
    if (lane_id() != 0) return;
    self.state->call = call;
    self.state->hands_dealt = 0;
  }
};

// The buffer of each peer whose flag has come, else null. Lives in shared memory.
using Arrived = char* [kRanks];

// A receive changes nothing unless a peer is lost, so it may run more than once.
struct Receive : Exchange {
  __device__ Receive(const Endpoint& self, u32 signature)
      : Exchange{self, self.state->call, signature} {}

  __device__ const char* mailbox(int index) const { return mailbox_in(own_buffer(), index); }

  // Every thread calls this before it reads a mailbox.
  __device__ void await_peers(Arrived& arrived, int phase) const {
    // A thread for each half, so that the first look at the flags need not wait for `call` to load.
#pragma unroll 1
    for (int index = threadIdx.x; index < 2 * kRanks; index += kThreads) {
      const int peer = index % kRanks;
      char* buffer = self.state->buffer_of[peer];
      const u64* flag = flags_in(own_buffer()) + index;
      const u64 seen = look_at(flag);
      if (index / kRanks != half()) continue;
      arrived[peer] = buffer && await_flag(flag, seen, peer, phase) ? buffer : nullptr;
    }
    // Passes what those threads acquired on to the block.
    __syncthreads();
    // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
    ptx::admit_next_kernel();
  }

  // Every thread calls this after its last read of a peer's memory. Peers leave that alone while
  // they wait for this rank's next flag, but one that has given up waiting goes on.
  __device__ void confirm_reads(const Arrived& arrived, int phase) const {
    __syncthreads();
#pragma unroll 1
    for (int peer = threadIdx.x; peer < kRanks; peer += kThreads) {
      // Pairs with the fence in `lose`: if the block read anything newer, this sees the null.
      __threadfence_system();
      const auto* theirs = reinterpret_cast<const volatile State*>(arrived[peer]);
      if (theirs && !theirs->buffer_of[self.rank]) lose(peer, kGaveUp, phase);
    }
  }

 private:
  // A wait longer than this is no longer about latency, and can afford to ask the host.
  static constexpr u64 kPatienceNs = 2'000'000;
  static constexpr u32 kNapNs = 20'000;

  // Pairs with the release in Send::publish.
  __device__ static u64 look_at(const u64* flag) { return ptx::load_acquire_system(flag); }

  __device__ bool await_flag(const u64* flag, u64 seen, int peer, int phase) const {
    for (u64 start = 0;; seen = look_at(flag)) {
      if (seen == flag_value()) return true;
      if (seen >> 32 == call) return lose(peer, kOtherCall, phase);

      const u64 now = ptx::nanoseconds();
      if (start == 0) start = now;
      if (now - start > self.timeout_ns) return lose(peer, kTimedOut, phase);
      if (now - start > kPatienceNs) {
        if (status().cancelled) return lose(peer, kTimedOut, phase);
        ptx::sleep(kNapNs);
      }
    }
  }

  __device__ volatile Status& status() const { return *self.status; }

  // Later calls neither wait for this peer nor write to it.
  __device__ bool lose(int peer, int reason, int phase) const {
    static_cast<volatile State*>(self.state)->buffer_of[peer] = nullptr;
    status().lost[peer] = reason;
    status().lost_in_call = call;
    status().lost_in_phase = phase;
    // The host polls `any_lost` and then reads the rest. See also `confirm_reads`.
    __threadfence_system();
    status().any_lost = 1;
    return false;
  }
};

// Records input that a kernel had to skip, for the next check().
__device__ inline void report_bad_input(const Endpoint& self, int kind, i64 value) {
  self.status->bad_value = value;
  self.status->bad_input = kind;
}
