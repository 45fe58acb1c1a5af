// Every put and signal, with the rules of NVSHMEM that they keep. docs/nodes.md lists those.
//
// Addresses at a peer are offsets from State::buffer_of[peer]. Under NVSHMEM that is this rank's
// own buffer, which makes them symmetric addresses. A LocalCluster has no NVSHMEM, and copies
// instead.
#pragma once

#ifdef OVER_NVSHMEM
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
#endif

#include "common/piece.cuh"
#include "common/ptx.cuh"

namespace wire {

#ifdef OVER_NVSHMEM

// From 3.5 on a fence can name one peer, and a warp can share a quiet. On IBGDA the plain calls
// walk every peer's queue pairs, one after another.
#if NVSHMEM_VENDOR_MAJOR_VERSION * 100 + NVSHMEM_VENDOR_MINOR_VERSION >= 305

__device__ inline void fence(int peer) {
  nvshmemx_qp_handle_t queue_pairs = NVSHMEMX_QP_DEFAULT;
  nvshmemx_qp_fence(peer, &queue_pairs, 1);
}

// The whole warp calls this. After it, the sources of all earlier puts may be overwritten.
__device__ inline void finish_puts() {
  nvshmemx_qp_handle_t queue_pairs = NVSHMEMX_QP_DEFAULT;
  nvshmemx_qp_quiet_warp(NVSHMEMX_PE_ALL, &queue_pairs, 1);
}

#else

__device__ inline void fence(int) { nvshmem_fence(); }

__device__ inline void finish_puts() {
  if (lane_id() == 0) nvshmem_quiet();
}

#endif

// The whole warp calls this. It returns before the source is read: see `finish_puts`.
__device__ inline void put(char* to, const char* from, i64 bytes, int peer) {
  nvshmemx_putmem_nbi_warp(to, from, bytes, peer);
}

// Pairs with `acquire`.
__device__ inline void signal(u64* word, u64 value, int peer) {
  // Only a fence keeps a signal from overtaking the puts, and the signal, before it.
  fence(peer);
  nvshmemx_signal_op(reinterpret_cast<uint64_t*>(word), value, NVSHMEM_SIGNAL_SET, peer);
}

// A plain load of a signal is undefined.
__device__ inline u64 look_at(u64* word) {
  return nvshmem_signal_fetch(reinterpret_cast<uint64_t*>(word));
}

// A fetch says nothing about the data. A test that succeeds makes what the NIC wrote visible.
__device__ inline void acquire(u64* word, u64 least) {
  nvshmem_uint64_test(reinterpret_cast<uint64_t*>(word), NVSHMEM_CMP_GE, least);
  // For a transport that puts by plain stores.
  __threadfence_system();
}

#else

__device__ inline void put(char* to, const char* from, i64 bytes, int) {
  using Stretch = Piece<8 * kLanes * sizeof(Vector), 8>;
  constexpr int kBytes = Stretch::kRowUnits * sizeof(Vector);
  i64 done = 0;
  for (Stretch stretch; done + kBytes <= bytes; done += kBytes) {
    stretch.load(from + done, 0);
    stretch.store(to + done, 0);
  }
  for (done += lane_id(); done < bytes; done += kLanes) to[done] = from[done];
}

__device__ inline void signal(u64* word, u64 value, int) { ptx::store_release_system(word, value); }
__device__ inline u64 look_at(u64* word) { return ptx::load_acquire_system(word); }
__device__ inline void acquire(u64*, u64) {}
__device__ inline void finish_puts() {}

#endif

}  // namespace wire
