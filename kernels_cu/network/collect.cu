// With a network, or if ranks can be masked, this does the waiting for the kernels after it. They
// then need no NVSHMEM, and all their blocks agree on who is there. One block; a thread a peer.

#include "network/network.cuh"

struct Params {
  Endpoint self;
  Signature signature;
  int way;
  int phase;
  int wave;
  int is_last_wave;
};

extern "C" __global__ void __launch_bounds__(kThreads) collect(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();

  const Signals signals{{{p.self, p.self.state->call, p.signature.value()}}};
  const u32 waves = p.is_last_wave ? Signals::kWhole : p.wave + 1;
#pragma unroll 1
  for (int peer = threadIdx.x; peer < kRanks; peer += kThreads) {
    char* buffer = p.self.state->buffer_of[peer];
    if (buffer && puts_to(p.way, peer, p.self.rank)) {
      signals.await_waves(buffer, peer, waves, p.way, p.phase);
    } else if (buffer && p.is_last_wave && are_neighbours(p.self.rank, peer)) {
      const u64 seen = signals.look_at(signals.flag_in(signals.own_buffer(), peer));
      signals.await_neighbour(buffer, peer, p.phase, seen);
    }
  }
  __syncthreads();
  ptx::admit_next_kernel();

  // Only a relay's signal says that the ranks behind it are in step, and any of them can delay it.
  for (int peer = threadIdx.x; p.way == kFromRelays && peer < kRanks; peer += kThreads) {
    const int relay = relay_for(p.self.rank, node_of(peer));
    if (!are_neighbours(p.self.rank, peer) && signals.has_lost(relay)) {
      signals.lose(peer, signals.status().lost[relay], p.phase);
    }
  }
}
