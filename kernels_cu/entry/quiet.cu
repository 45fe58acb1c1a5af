// Ends the puts of a call that a reset drops. One warp. Every group with a network loads this
// kernel, so it is also where other kernels find NVSHMEM's state.

#include "core/team.cuh"
#include "protocol/rdma.cuh"

struct Params {
  int unused;
};

extern "C" __global__ void __launch_bounds__(kThreads) quiet(const __grid_constant__ Params) {
  ptx::await_previous_kernel();
  rdma::quiet();
}
