// The receive of combine_weights: each choice takes its number from its expert's rank.

#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  float* out;  // [rows, kTopK]
  Routing routing;
  int rows;
  u32 signature;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    weights_receive(const __grid_constant__ Params p) {
  __shared__ Arrived arrived;
  ptx::await_previous_kernel();

  const RoutingSummary summary = p.routing.summary();
  const Receive receive(p.self, p.signature + summary.call);
  const int num_tokens = summary.tokens_coming_home(p.self, p.self.state->resets, p.rows);
  receive.await_peers(arrived, kCombine);

  const int* experts = p.routing.experts();
  for (int entry = spare_thread_id(); entry < p.rows * kTopK; entry += grid_threads()) {
    const int expert = entry / kTopK < num_tokens ? experts[entry] : kNone;
    float value = 0.0f;
    if (in_range(expert, kExperts) && arrived[rank_of(expert)]) {
      // Weights that name one expert were summed, so they share a gradient: the first mention's.
      int first_mention = entry - entry % kTopK;
      while (experts[first_mention] != expert) ++first_mention;
      value = reinterpret_cast<const float*>(receive.mailbox(rank_of(expert)))[first_mention];
    }
    p.out[entry] = value;
  }
}
