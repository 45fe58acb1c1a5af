// Reads or changes which peers a buffer and its twin go without. It touches no peer's memory, and a
// thread takes each rank.

#include "protocol/epochs.cuh"

enum MaskEdit { kQuery = 0, kMask = 1, kUnmask = 2, kClean = 3 };

struct Params {
  Endpoint self;
  Endpoint twin;
  int edit;   // A MaskEdit.
  int rank;   // To mask or unmask.
  int* mask;  // [kRanks], for a query.
};

static_assert(kRanks <= kThreads);

__device__ void set_loss(const Endpoint& self, int peer, int loss) {
  self.state->lost[peer] = self.status->lost[peer] = loss;
  if (loss) self.status->any_lost = 1;
}

// A rank that has masked itself goes without all others, but does not call them masked.
__device__ bool is_masked(const State& state, int self, int rank) {
  if (rank == self) return state.is_alone;
  return state.is_alone ? state.lost[rank] == kNamed : state.lost[rank] != 0;
}

__device__ void mask(const Endpoint& self, int rank, int peer) {
  if (peer == self.rank) {
    self.state->is_alone |= rank == peer;
  } else if (rank == peer) {
    set_loss(self, peer, kNamed);
  } else if (rank == self.rank && !self.state->lost[peer]) {
    set_loss(self, peer, kCutOff);
  }
}

// The whole block calls this. A call that lost a peer may have left any counter halfway.
__device__ void next_epoch(const Endpoint& self, int peer, int loss, bool is_alone) {
  State& state = *self.state;
  if (peer == 0) {
    state.call = ++state.epoch * kCallsOfEpoch;
    ++state.resets;
    state.work[0] = state.work[1] = {};
    state.is_alone = is_alone;
    self.status->any_lost = 0;
  }
  Block::sync();
  if (peer >= kRanks) return;
  set_loss(self, peer, loss);
  Link& link = *link_in(reinterpret_cast<char*>(&state), peer);
  for (int parity = 0; parity < 2; ++parity)
    link.tokens_packed[parity] = link.rows_packed[parity] = link.tokens_read[parity] = 0;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    edit_masks(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  const State& state = *p.self.state;
  const int self = p.self.rank, peer = threadIdx.x;
  if (p.edit == kQuery || p.edit == kMask) {
    if (peer >= kRanks) return;
    if (p.edit == kQuery) p.mask[peer] = is_masked(state, self, peer);
    for (int i = 0; i < 2 && p.edit == kMask; ++i) mask(i ? p.twin : p.self, p.rank, peer);
    return;
  }

  // A rank that unmasks itself comes back to all that it has not masked by name.
  const auto kept_loss = [&](int rank) {
    const int loss = state.lost[rank];
    if (p.edit == kClean || (p.rank == self && loss != kNamed)) return 0;
    return rank != p.rank ? loss : state.is_alone ? int(kCutOff) : 0;
  };
  bool is_change = p.edit == kClean || (p.rank == self && state.is_alone);
  for (int rank = 0; rank < kRanks; ++rank) is_change |= kept_loss(rank) != state.lost[rank];
  const int loss = peer < kRanks ? kept_loss(peer) : 0;
  const bool is_alone = state.is_alone && p.edit == kUnmask && p.rank != self;
  Block::sync();
  for (int i = 0; i < 2 && is_change; ++i) next_epoch(i ? p.twin : p.self, peer, loss, is_alone);
}
