// Bulk copies, which the TMA of sm_90 and later runs in the background. Addresses and sizes are
// multiples of 16. The TMA is a proxy of its own in the memory model.
#pragma once

#include "arch/memory.cuh"

namespace ptx {

__device__ inline u64 cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// Orders this thread's bulk copies with the ordinary accesses that it has made or acquired.
__device__ inline void fence_bulk_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ inline void init_bulk_barrier(u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void start_bulk_load(char* to, const char* from, u32 bytes, u64* barrier,
                                       bool evict_first) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy(evict_first))
      : "memory");
}

// `parity` is that of the number of earlier loads on this barrier.
__device__ inline void await_bulk_load(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

__device__ inline void start_bulk_store(char* to, const char* from, u32 bytes, bool evict_first) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes), "l"(cache_policy(evict_first))
      : "memory");
}

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The barrier's phase then also waits for so many bytes from the TMA.
__device__ inline void arrive_and_expect(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Loads the map's box that starts at that row and byte, with zeros for what is outside the matrix.
__device__ inline void start_tile_load(Vector* to, const TensorMap& map, int row, int byte,
                                       u64* barrier, bool evict_first) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(shared_address(barrier)), "l"(cache_policy(evict_first))
      : "memory");
}

// This thread's bulk stores have read their source.
__device__ inline void await_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// This thread's bulk stores are complete.
__device__ inline void await_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace ptx
