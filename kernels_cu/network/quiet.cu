// Ends a call's puts, so that the next call may overwrite the outboxes. On some networks that takes
// longer than the receive, so it runs beside the receive and not before it. One warp.

#include "network/wire.cuh"

struct Params {
  int unused;
};

extern "C" __global__ void __launch_bounds__(kThreads) quiet(const __grid_constant__ Params) {
  // The receive admits this kernel only after its own wait, when every `ship` has ended.
  wire::finish_puts();
  // Work that follows this kernel must find the receive done as well.
  ptx::await_previous_kernel();
}
