// The exchange between ranks: where messages lie, and how a send ends and a receive begins.
#pragma once

#include "exchange/flags.cuh"

struct Exchange : Flags {
  __device__ char* mailbox_in(char* buffer, int mailbox) const {
    return buffer + kInboxOffset + (half() * kMailboxes + mailbox) * i64(kMailboxBytes);
  }

  // Where this rank, or a neighbour, packs its message for a far peer. A quiet frees an outbox for
  // the next call; one that a relay reads needs two halves, like a mailbox.
  __device__ char* outbox_in(char* buffer, int peer) const {
    const int outbox = (kRelaysSum ? half() * kOutboxes : 0) + far_index(self.rank, peer);
    return buffer + kOutboxOffset + outbox * i64(kOutboxBytes);
  }

  // Where a relay gets a source's tokens in a dispatch, and packs their sums in a combine.
  __device__ char* relay_box_in(char* buffer, int relay, int source) const {
    const int box = half() * kRelayBoxes + client_index(relay, source);
    return buffer + kRelayOffset + box * i64(kMailboxBytes);
  }

  // Has the next `ship` put the first `bytes` at `from`, less those that it has put already.
  __device__ void consign(int peer, const char* from, char* to, i64 bytes) const {
    Cargo& cargo = self.state->cargo[peer];
    cargo.from = from;
    cargo.to = to;
    cargo.packed = bytes;
  }
};

struct Send : Exchange {
  __device__ Send(const Endpoint& self, u32 signature)
      : Exchange{{{self, self.state->call + 1, signature}}},
        early_neighbour_(neighbour(lane_id())) {}

  // Null for a lost peer: it may be any number of calls behind, and still reading this half.
  __device__ char* mailbox_at(int peer, int mailbox) const {
    char* buffer = self.state->buffer_of[peer];
    return buffer ? mailbox_in(buffer, mailbox) : nullptr;
  }

  // Where to write for a peer: this rank's mailbox there, or an outbox here. Null if it is lost.
  __device__ char* message_for(int peer) const {
    char* mailbox = mailbox_at(peer, self.rank);
    return mailbox && !are_neighbours(self.rank, peer) ? outbox_in(own_buffer(), peer) : mailbox;
  }

  // Every thread calls this after its last store. The last block flags all neighbours, idle or not.
  // A send that kNeedsAll has waited for every peer, and its rows are wrong if any block lost one.
  template <bool kNeedsAll = false>
  __device__ void publish() const {
    // Orders the block's stores before its count.
    __syncthreads();
    if (warp_id() != 0 || !is_last_block()) return;

    bool has_lost_one = false;
    for (int peer = lane_id(); kNeedsAll && peer < kRanks; peer += kLanes) {
      has_lost_one |= has_lost(peer);
    }
    const int reason = kNeedsAll && lanes_where(has_lost_one) ? kCutOff : kHasCome;
#pragma unroll 1
    for (int index = lane_id(); index < kRanksPerNode; index += kLanes) {
      char* buffer = index < kLanes && reason == kHasCome ? early_neighbour_ : neighbour(index);
      if (buffer) raise_flag(buffer, self.rank, reason);
    }
    // Every block was done with these before it counted itself.
    if (lane_id() != 0) return;
    self.state->call = call;
    self.state->hands_dealt = 0;
    self.state->started = self.start;
  }

 private:
  // The buffer of a rank of this node. Null if there is no such rank, or it is lost.
  __device__ char* neighbour(int index) const {
    const int node = node_of(self.rank);
    return index < ranks_in(node) ? self.state->buffer_of[first_rank_of(node) + index] : nullptr;
  }

  // Loaded at once, so that no load stands between the two fences. That also brings the addresses
  // for `mailbox_at` into the L1 cache.
  char* early_neighbour_;
};

// The buffer of each peer whose message has come, else null. Lives in shared memory.
using Arrived = char* [kRanks];

// A receive changes no flag unless a peer is lost, so several kernels may wait for one call.
struct Receive : Exchange {
  __device__ Receive(const Endpoint& self, u32 signature)
      : Exchange{{{self, self.state->call, signature}}} {}

  __device__ const char* mailbox(int index) const { return mailbox_in(own_buffer(), index); }

  // Every thread calls this before it reads a mailbox.
  __device__ void await_peers(Arrived& arrived, int phase) const {
    // A thread for each half, so that the first look at the flags need not wait for `call` to load.
#pragma unroll
    for (int base = 0; base < 2 * kRanks; base += kThreads) {
      const u32 index = base + threadIdx.x;
      if (index >= 2 * kRanks) break;
      const int peer = index % kRanks;
      char* buffer = self.state->buffer_of[peer];
      const u64 seen = look_at(flags_in(own_buffer()) + index);
      if (index / kRanks != half()) continue;
      arrived[peer] = buffer && await_flag(buffer, peer, phase, seen) ? buffer : nullptr;
    }
    // Passes what those threads acquired on to the block.
    __syncthreads();
    // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
    ptx::admit_next_kernel();
  }

  // Every thread calls this after its last read of a neighbour's memory. Peers leave that alone
  // while they wait for this rank's next flag, but one that has given up waiting goes on.
  __device__ void confirm_reads(const Arrived& arrived, int phase) const {
    __syncthreads();
#pragma unroll 1
    for (int peer = threadIdx.x; peer < kRanks; peer += kThreads) {
      if (!are_neighbours(self.rank, peer)) continue;
      // Pairs with the fence in `lose`: if the block read anything newer, this sees the null.
      __threadfence_system();
      if (arrived[peer] && has_lost_in(arrived[peer], self.rank)) lose(peer, kGaveUp, phase);
    }
  }

  // The kernel that ends a call does this once. The host does not see the replays of other
  // frameworks' graphs, so only the GPU can tell that a call came between a start and its wait.
  __device__ void confirm_start() const {
    if (self.start == 0 || blockIdx.x != 0 || threadIdx.x != 0) return;
    if (self.state->started != self.start) report_bad_input(self, kOtherStart, 0);
    self.state->started = 0;
  }

  __device__ static bool has_lost_in(char* buffer, int peer) {
    return !state_in(buffer).buffer_of[peer];
  }

  // Every thread of a relay calls this after its last store. The last block gives each neighbour
  // each source's flag, or the reason why the source is lost.
  __device__ void pass_flags_on() const {
    __syncthreads();
    if (warp_id() != 0 || !is_last_block()) return;
    const int node = node_of(self.rank);
    for (int pair = lane_id(); pair < kRanks * ranks_in(node); pair += kLanes) {
      const int source = pair / ranks_in(node);
      if (!relays_for(self.rank, source)) continue;
      char* buffer = self.state->buffer_of[first_rank_of(node) + pair % ranks_in(node)];
      if (buffer) raise_flag(buffer, source, has_lost(source) ? status().lost[source] : kHasCome);
    }
  }

 private:
  __device__ bool await_flag(char* buffer, int peer, int phase, u64 seen) const {
    if (kForward && phase == kDispatch && !are_neighbours(self.rank, peer)) {
      return await_forwarded(peer, seen);
    }
    if (kFollowsCollect || !are_neighbours(self.rank, peer)) return true;
    return await_neighbour(buffer, peer, phase, seen);
  }
};
