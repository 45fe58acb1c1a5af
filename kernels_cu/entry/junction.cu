// Does nothing. It gives a graph of parallel branches one first node and one last, without which
// CUDA takes some 25 microseconds longer to replay it.

#include "core/team.cuh"

struct Params {
  int unused;
};

extern "C" __global__ void __launch_bounds__(kThreads) junction(Params) {
  ptx::await_previous_kernel();
}
