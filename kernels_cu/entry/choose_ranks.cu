// Ids for tokens that name ranks and no experts: each of those ranks' first expert.

#include "core/placement.cuh"
#include "core/team.cuh"
#include "protocol/state.cuh"

struct Params {
  Endpoint self;
  const u8* token_in_rank;  // [rows, kRanks]
  int* ids;                 // [rows, kTopK]
  int rows;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    choose_ranks(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token >= p.rows) return;
  int* ids = p.ids + token * kTopK;
  int chosen = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    if (!p.token_in_rank[i64(token) * kRanks + rank]) continue;
    if (chosen < kTopK) ids[chosen] = first_expert_of(rank);
    ++chosen;
  }
  if (chosen > kTopK) report_bad_input(p.self, kTooManyRanks, chosen);
  for (; chosen < kTopK; ++chosen) ids[chosen] = kNone;
}
