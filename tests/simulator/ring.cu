// Exercises the NVSHMEM stand-in: each rank passes kRounds messages to the next through one outbox.

#include "arch/ordering.cuh"
#include "nvshmem.h"

constexpr int kRanks = given::kRanks, kRounds = given::kRounds, kWords = given::kWords;

struct Params {
  int* outbox;  // [kWords], symmetric
  int* inbox;   // [kRounds, kWords], symmetric
  u64* flag;    // Symmetric; counts the messages that have come.
  int* seen;    // [kRounds, kWords]: each message, as it was when its signal came.
  int rank;
};

extern "C" __global__ void ring(const Params p) {
  const int next = (p.rank + 1) % kRanks;
  for (int round = 0; round < kRounds; ++round) {
    for (int i = lane_id(); i < kWords; i += kLanes)
      p.outbox[i] = (p.rank * kRounds + round) * kWords + i;
    nvshmemx_putmem_nbi_warp(p.inbox + round * kWords, p.outbox, kWords * sizeof(int), next);
    if (lane_id() == 0) {
      nvshmem_fence();
      nvshmemx_signal_op(p.flag, 1, NVSHMEM_SIGNAL_ADD, next);
      while (nvshmem_signal_fetch(p.flag) <= u64(round)) ptx::sleep(0);
      for (int i = round * kWords; i < (round + 1) * kWords; ++i) p.seen[i] = p.inbox[i];
      nvshmem_quiet();
    }
    __syncwarp();
  }
}
