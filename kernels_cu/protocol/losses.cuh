// How a rank gives up a peer, and what it tells the others.
#pragma once

#include "protocol/call.cuh"
#include "protocol/rdma.cuh"

// Whether any of the buffer's calls are forwarded, if not this one.
constexpr bool kHasRelays = given::kHasRelays;

__device__ inline bool has_lost(const Call& call, int peer) {
  return static_cast<volatile int*>(call.state().lost)[peer];
}

// Writes one of this rank's Notices at a peer.
__device__ inline void notify(const Call& call, int peer, u64 Notices::* word, u64 value) {
  Link* link = call.link_at(peer, call.self.rank);
  if (on_same_node(call.self.rank, peer)) {
    ptx::store_release_system(&(link->p2p.*word), value);
  } else {
    rdma::signal(&(link->rdma.*word), value, peer);
  }
}

__device__ inline u64 notice_from(const Call& call, int peer, u64 Notices::* word) {
  Link* link = call.link_here(peer);
  const u64 stored = ptx::load_relaxed_system(&(link->p2p.*word));
  return stored || on_same_node(call.self.rank, peer) ? stored : rdma::look_at(&(link->rdma.*word));
}

// An abort flag counts only in the epoch in which it was raised.
constexpr int kLossBits = 3, kLossMask = (1 << kLossBits) - 1;

__device__ inline u64 abort_word(const Call& call, int loss) {
  return kMasks ? u64(call.shared.epoch) << kLossBits | loss : loss;
}

__device__ inline int loss_in(const Call& call, u64 word) {
  return !kMasks ? word : word >> kLossBits == call.shared.epoch ? word & kLossMask : 0;
}

__device__ inline bool is_of_later_epoch(const Call& call, u64 word) {
  return kMasks && word >> kLossBits > call.shared.epoch;
}

// Later calls neither wait for this peer nor write to it.
__device__ inline void lose(const Call& call, int peer, int reason) {
  const bool is_news = atomicCAS(&call.state().lost[peer], 0, reason) == 0;
  // The reason is recorded first, or a team that saw the block's flag would record kCutOff instead.
  __threadfence_system();
  atomicOr(reinterpret_cast<u32*>(&call.shared.is_lost[peer]), 1u);
  if (!is_news) return;
  if (State* twin = kMasks ? call.state().twin : nullptr) atomicCAS(&twin->lost[peer], 0, reason);
  // The host may look at any time, and does so in the opposite order.
  call.status().lost_in_call[peer] = call.number;
  call.status().lost_in_phase[peer] = call.phase;
  __threadfence_system();
  call.status().lost[peer] = reason;
  __threadfence_system();
  call.status().any_lost = 1;
  if (reason == kNamed) return;

  // Without the abort flag a late rank would spend a timeout on this one, and so be late for all
  // the others.
  const int as_peer_sees_it = reason == kTimedOut    ? kGaveUp
                              : reason == kOtherCall ? reason
                                                     : kCutOff;
  if (kMasks && reason == kTimedOut)
    notify(call, peer, &Notices::next_epoch, call.shared.epoch + 1);
  notify(call, peer, &Notices::abort, abort_word(call, as_peer_sees_it));
  // The ranks of this node exchange that peer's tokens with each other, so all lose it together.
  if (!kHasRelays || on_same_node(call.self.rank, peer)) return;
  const Run node = ranks_on_node_of(call.self.rank);
#pragma unroll 1
  for (int rank = node.begin; rank < node.end; ++rank) {
    const int as_node_sees_it = reason == kGaveUp ? kCutOff : reason;
    ptx::store_release_system(&call.link_at(rank, peer)->p2p.abort, as_node_sees_it);
  }
}

// Tells all peers, once in a call, that this rank is alive and is waiting for another.
__device__ inline void report_held_up(const Call& call) {
  if (atomicExch(&call.state().held_up_in, call.number) == call.number) return;
#pragma unroll 1
  for (int peer = 0; peer < kRanks; ++peer) {
    if (!has_lost(call, peer)) notify(call, peer, &Notices::held_up, call.number + 2);
  }
}

// In this call or the one before it.
__device__ inline bool is_held_up(const Call& call, int peer) {
  return notice_from(call, peer, &Notices::held_up) > call.number;
}
