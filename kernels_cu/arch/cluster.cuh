// Thread block clusters, from sm_90 on: adjacent blocks that run at the same time, and can write to
// each other's shared memory. `block` counts within the cluster, and an address is that of the same
// place in the calling block.
#pragma once

#include "arch/tma.cuh"

namespace ptx {

__device__ inline u32 address_in(u32 block, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(block));
  return address;
}

// Every thread of the cluster calls this. It orders all their earlier accesses.
__device__ inline void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

__device__ inline void arrive_in(u32 block, u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, barrier))
               : "memory");
}

// The word counts towards the bytes that the barrier expects: see arrive_and_expect.
__device__ inline void start_store_in(u32 block, u32* to, u32 word, u64* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
          address_in(block, to)),
      "r"(word), "r"(address_in(block, barrier))
      : "memory");
}

// As await_phase, for a word from start_store_in.
__device__ inline void await_store(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// As start_tile_load, but one read of the L2 cache serves the cluster's first kBlocks.
template <int kBlocks>
__device__ inline void start_tile_multicast(Vector* to, const TensorMap& map, int row, int byte,
                                            u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(shared_address(barrier)), "h"(u16((1 << kBlocks) - 1))
      : "memory");
}

}  // namespace ptx
