// NVSHMEM's device calls, on the network of network.h.
#pragma once

#include "cuda.h"

#define NVSHMEM_VENDOR_MAJOR_VERSION 3
#define NVSHMEM_VENDOR_MINOR_VERSION 9

using uint64_t = unsigned long long;
using nvshmemx_qp_handle_t = int;

enum { NVSHMEMX_QP_DEFAULT = 1, NVSHMEMX_PE_ALL = 1 << 15 };
enum { NVSHMEM_CMP_GE = 5, NVSHMEM_SIGNAL_SET = 9, NVSHMEM_SIGNAL_ADD = 10 };

inline void nvshmem_putmem_nbi(void* to, const void* from, unsigned long bytes, int peer) {
  sim::put(to, from, bytes, peer);
}

inline void nvshmemx_putmem_nbi_warp(void* to, const void* from, unsigned long bytes, int peer) {
  __syncwarp();
  if (sim::lane() == 0) sim::put(to, from, bytes, peer);
  __syncwarp();
}

inline void nvshmemx_signal_op(unsigned long long* flag, unsigned long long value, int op,
                               int peer) {
  sim::put_signal(flag, value, op == NVSHMEM_SIGNAL_ADD, peer);
}

inline unsigned long long nvshmem_signal_fetch(unsigned long long* flag) { return sim::poll(flag); }

inline int nvshmem_uint64_test(unsigned long long* flag, int, unsigned long long least) {
  return sim::poll(flag) >= least;
}

inline void nvshmem_fence() { sim::fence(-1); }
inline void nvshmem_quiet() { sim::quiet(); }

inline void nvshmemx_qp_fence(int peer, nvshmemx_qp_handle_t*, int) { sim::fence(peer); }

inline void nvshmemx_qp_quiet_warp(int peer, nvshmemx_qp_handle_t*, int) {
  if (sim::lane() == 0 && peer == NVSHMEMX_PE_ALL) sim::quiet();
  __syncwarp();
}
