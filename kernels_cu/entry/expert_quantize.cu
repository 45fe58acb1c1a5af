// Casts the experts' rows to FP8, as a dispatch would. A block takes one row at a time.

#include "core/team.cuh"
#include "format/cast.cuh"
#include "stages/groups.cuh"

using Fp8Piece = CastPiece<Fp8Block<false>, 1>;

struct Params {
  Groups groups;
  const char* x;  // [capacity, kHidden]
  char* out;  // Rows of the same size, each with the e4m3 in its first half and then the scales.
};

extern "C" __global__ void __launch_bounds__(kThreads)
    expert_quantize(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Group group = find_group<1>(p.groups, index);
    if (group.rows.size() == 0) return;
    const i64 offset = i64(group.rows.begin + group.tile) * kHidden * kElementBytes;
    for (int number = Block::warp(); number < Fp8Piece::kPerRow; number += Block::kWarps) {
      Fp8Piece piece;
      piece.start(p.x + offset, number);
      piece.measure();
      piece.encode();
      piece.store(p.out + offset, number);
      piece.store_scales<1>(lane_id() == 0 ? p.out + offset + kHidden : nullptr, number);
    }
  }
}
