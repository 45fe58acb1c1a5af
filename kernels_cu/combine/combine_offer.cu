// Combine's send when it is direct: no row moves. One block tells each source at which row of `y`
// its tokens start, and the flag says that `y` is ready to be read.

#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  Routing routing;
  u32 signature;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    combine_offer(const __grid_constant__ Params p) {
  p.routing.prefetch_for_send(p.self);
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const Send send(p.self, p.signature + p.routing.summary().call);
  for (int source = threadIdx.x; source < kRanks; source += kThreads) {
    auto* first_row = reinterpret_cast<int*>(send.message_for(source));
    if (first_row) *first_row = p.routing.spans()[source].first;
  }
  send.publish();
}
