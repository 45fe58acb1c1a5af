// How ranks that have each cleared their masks alone come back into step: see docs/protocol.md.
#pragma once

#include "protocol/ends.cuh"
#include "protocol/waits.cuh"

// Epoch n numbers its calls from n times this. It is 2^39 over the golden ratio, which keeps the
// epochs' stamps far apart.
constexpr u64 kCallsOfEpoch = 339'767'778'495;

// One warp calls this. A peer that has begun the epoch has ended all its earlier calls, and so no
// longer reads the mailboxes that this call is about to write.
static __device__ __noinline__ void meet_peers(Call call) {
  const u64 begun = abort_word(call, 0);
  for_each_lane<kRanks>(kRanks, [&](int peer) {
    if (peer != call.self.rank && !has_lost(call, peer)) notify(call, peer, &Notices::abort, begun);
  });
  __syncwarp();
  for_each_lane<kRanks>(kRanks, [&](int peer) {
    const End end = plain_end(call, peer);
    Notices& notices = end.is_rdma() ? end.here->rdma : end.here->p2p;
    if (peer != call.self.rank) Wait{call, end}.until({&notices.abort, begun, kLossMask});
  });
}

// Every warp calls this after Call::begin, naming its team.
template <class Team>
__device__ inline void begin_epoch_if_new(const Call& call, Team, int warp) {
  if (!kMasks || !call.step.opens || call.shared.epoch == 0) return;
  if (call.number != call.shared.epoch * kCallsOfEpoch + 1) return;
  if (Team::has_first(warp)) meet_peers(call);
  Block::sync();
}
