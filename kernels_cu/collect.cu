// Waits until the far peers' puts have landed, so that the kernels after it need no NVSHMEM. One
// block, with a thread for each peer.

#include "network.cuh"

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

  const Signals signals{{p.self, p.self.state->call, p.signature.value()}};
  const u32 waves = p.is_last_wave ? Signals::kWhole : p.wave + 1;
#pragma unroll 1
  for (int peer = threadIdx.x; peer < kRanks; peer += kThreads) {
    if (puts_to(p.way, peer, p.self.rank) && !signals.has_lost(peer)) {
      signals.await_waves(peer, waves, p.phase);
    }
  }
  __syncthreads();
  ptx::admit_next_kernel();

  // Only a relay's signal says that the ranks behind it are in step.
  for (int peer = threadIdx.x; p.way == kFromRelays && peer < kRanks; peer += kThreads) {
    const bool is_far = !are_neighbours(p.self.rank, peer);
    if (is_far && signals.has_lost(relay_for(p.self.rank, node_of(peer)))) {
      signals.lose(peer, kCutOff, p.phase);
    }
  }
  if (p.is_last_wave && threadIdx.x == 0) wire::finish_puts();
}
