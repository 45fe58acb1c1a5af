// Puts what the kernel before has packed: one put for each peer, and after a call's last wave one
// signal. A warp takes one peer at a time.

#include "network/network.cuh"

struct Params {
  Endpoint self;
  Signature signature;
  // On the way to the relays: a header, and the slots that a relay forwards in one wave.
  i64 header_bytes;
  i64 wave_bytes;
  int way;
  int is_last_wave;
};

__device__ void ship_to(const Params& p, const Signals& signals, int peer) {
  Traffic& traffic = p.self.state->traffic;
  const Cargo cargo = p.self.state->cargo[peer];
  const auto signal = [&](u32 waves) {
    // Orders all lanes' share of the put before the one lane's fence.
    __syncwarp();
    if (lane_id() != 0) return;
    signals.send(peer, waves);
    atomicAdd(&traffic.signals, 1ull);
  };

  // One wave late, since a fence may wait for the wire: that way it was busy during the packing.
  if (p.way == kToRelays && cargo.shipped > 0) {
    signal((cargo.shipped - p.header_bytes) / p.wave_bytes);
  }
  __syncwarp();
  if (const i64 bytes = cargo.packed - cargo.shipped) {
    wire::put(cargo.to + cargo.shipped, cargo.from + cargo.shipped, bytes, peer);
    if (lane_id() == 0) {
      atomicAdd(&traffic.puts, 1ull);
      atomicAdd(&traffic.bytes, u64(bytes));
    }
  }
  if (p.is_last_wave) signal(Signals::kWhole);
  if (lane_id() == 0) p.self.state->cargo[peer].shipped = p.is_last_wave ? 0 : cargo.packed;
}

extern "C" __global__ void __launch_bounds__(kThreads) ship(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  // A send takes its number only in its last wave. A relay's sums come after that.
  const bool is_numbered = p.is_last_wave || p.way == kFromRelays;
  const Signals signals{{{p.self, p.self.state->call + !is_numbered, p.signature.value()}}};
#pragma unroll 1
  for (int step = grid_warp_id(); step < kRanks; step += grid_warps()) {
    // Each rank starts with another peer, or all would crowd the first one's link.
    const int peer = (p.self.rank + step) % kRanks;
    if (puts_to(p.way, p.self.rank, peer) && !signals.has_lost(peer)) ship_to(p, signals, peer);
  }
}
