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

// A rank that has fallen behind in its epochs catches up with those that have waited for it.
__device__ u32 next_epoch(const Params& p) {
  u32 epoch = p.self.state->epoch + 1;
  for (int i = 0; i < 2 * kRanks; ++i) {
    const int peer = i / 2;
    Link* link = link_in(reinterpret_cast<char*>(i % 2 ? p.twin.state : p.self.state), peer);
    const bool is_p2p = on_same_node(p.self.rank, peer);
    const u32 theirs = is_p2p ? ptx::load_relaxed_system(&link->p2p.next_epoch)
                              : rdma::look_at(&link->rdma.next_epoch);
    epoch = max(epoch, theirs);
  }
  return epoch;
}

// Whether this rank is one that others go without, as far as it can tell.
__device__ bool is_left_out(const State& state) {
  bool was_given_up = false;
  for (int rank = 0; rank < kRanks; ++rank) was_given_up |= state.lost[rank] == kGaveUp;
  return was_given_up || state.is_alone;
}

// What stays of a loss. A rank that unmasks itself comes back to all that it has not named.
__device__ int kept_loss(const Params& p, int peer) {
  const State& state = *p.self.state;
  const int loss = state.lost[peer];
  if (p.edit == kClean || (p.rank == p.self.rank && loss != kNamed)) return 0;
  return peer != p.rank ? loss : state.is_alone ? int(kCutOff) : 0;
}

// A call that lost a peer may have left any counter halfway.
__device__ void begin_epoch(const Endpoint& self, u32 epoch, bool is_alone) {
  State& state = *self.state;
  state.epoch = epoch;
  state.call = epoch * kCallsOfEpoch;
  ++state.resets;
  state.work[0] = state.work[1] = {};
  state.is_alone = is_alone;
  self.status->any_lost = 0;
  if (self.status->bad_input == kStaleHandle) self.status->bad_input = 0;
  for (int peer = 0; peer < kRanks; ++peer) {
    Link& link = *link_in(reinterpret_cast<char*>(&state), peer);
    for (int parity = 0; parity < 2; ++parity)
      link.tokens_packed[parity] = link.rows_packed[parity] = link.tokens_read[parity] = 0;
  }
}

// The whole block calls this.
__device__ void clear(const Params& p, int peer) {
  const State& state = *p.self.state;
  const bool is_self = p.rank == p.self.rank;
  const bool changes =
      p.edit == kClean || (is_self ? is_left_out(state) : is_masked(state, p.self.rank, p.rank));
  const bool is_alone = state.is_alone && p.edit == kUnmask && !is_self;
  const int loss = peer < kRanks ? kept_loss(p, peer) : 0;
  Block::sync();
  if (!changes) return;
  const u32 epoch = peer == 0 ? next_epoch(p) : 0;
  for (int i = 0; i < 2 && peer == 0; ++i) begin_epoch(i ? p.twin : p.self, epoch, is_alone);
  Block::sync();
  for (int i = 0; i < 2 && peer < kRanks; ++i) set_loss(i ? p.twin : p.self, peer, loss);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    edit_masks(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  const int peer = threadIdx.x;
  if (p.edit == kUnmask || p.edit == kClean) return clear(p, peer);
  if (peer >= kRanks) return;
  if (p.edit == kQuery) p.mask[peer] = is_masked(*p.self.state, p.self.rank, peer);
  for (int i = 0; i < 2 && p.edit == kMask; ++i) mask(i ? p.twin : p.self, p.rank, peer);
}
