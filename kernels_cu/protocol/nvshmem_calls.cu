// The calls of rdma.cuh over NVSHMEM, with the rules that they keep: docs/nodes.md lists those.
// NVSHMEM's headers take seconds to compile, so this file is compiled once and linked to each
// kernel.

// NVRTC cannot compile the umbrella headers of the releases that have this one.
#if __has_include(<non_abi/nvshmem_build_options.h>)
#include <non_abi/nvshmem_build_options.h>
// The options come first.
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>
#include <non_abi/nvshmem_version.h>
#else
#include <nvshmem.h>
#include <nvshmemx.h>
#endif
static_assert(NVSHMEM_VENDOR_MAJOR_VERSION >= 3);

#include "protocol/rdma.cuh"

namespace rdma {

// From 3.5 on a fence can name one peer, and a warp can share a quiet. On IBGDA the plain calls
// walk every peer's queue pairs, one after another.
#if NVSHMEM_VENDOR_MAJOR_VERSION * 100 + NVSHMEM_VENDOR_MINOR_VERSION >= 305

static __device__ void fence(int peer) {
  nvshmemx_qp_handle_t queue_pairs = NVSHMEMX_QP_DEFAULT;
  nvshmemx_qp_fence(peer, &queue_pairs, 1);
}

__device__ void quiet() {
  nvshmemx_qp_handle_t queue_pairs = NVSHMEMX_QP_DEFAULT;
  nvshmemx_qp_quiet_warp(NVSHMEMX_PE_ALL, &queue_pairs, 1);
}

#else

static __device__ void fence(int) { nvshmem_fence(); }

__device__ void quiet() {
  if (lane_id() == 0) nvshmem_quiet();
}

#endif

__device__ void put(char* to, const char* from, i64 bytes, int peer) {
  nvshmemx_putmem_nbi_warp(to, from, bytes, peer);
}

__device__ void signal(u64* word, u64 value, int peer) {
  // Only a fence keeps a signal from overtaking the puts, and the signal, before it.
  fence(peer);
  nvshmemx_signal_op(reinterpret_cast<uint64_t*>(word), value, NVSHMEM_SIGNAL_SET, peer);
}

// A plain load of a signal is undefined.
__device__ u64 look_at(u64* word) {
  return nvshmem_signal_fetch(reinterpret_cast<uint64_t*>(word));
}

// A fetch says nothing about the data. A test that succeeds makes what the NIC wrote visible.
__device__ void acquire(u64* word, u64 least) {
  nvshmem_uint64_test(reinterpret_cast<uint64_t*>(word), NVSHMEM_CMP_GE, least);
  // For a transport that puts by plain stores.
  __threadfence_system();
}

}  // namespace rdma
