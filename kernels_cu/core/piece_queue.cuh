// A warp's pieces on their way from memory, first in and first out. They wait in shared memory, so
// many can be in flight while one short loop uses them. A lane takes only what it has asked for.
#pragma once

#include "arch/async_copy.cuh"
#include "core/piece.cuh"

template <class Piece, int kDepth>
struct PieceQueue {
  static constexpr int kUnits = sizeof(Piece) / sizeof(Vector);
  using Stages = Vector[kDepth][kUnits][kLanes];

  Stages& stages;

  // Asks for piece `index` of the row, as number `number` in the queue. One that is not wanted only
  // keeps the queue at its depth.
  __device__ void request(u32 number, const char* row, int index, bool is_wanted) const {
    const auto* first = reinterpret_cast<const Vector*>(row) + u32(Piece::place_of(index, 0));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      ptx::start_copy(&stages[number % kDepth][unit][lane_id()], first + unit * kLanes, true,
                      is_wanted && Piece::is_in_row(Piece::place_of(index, unit)));
    }
    ptx::end_copy_group();
  }

  // The oldest of exactly kDepth requests. The next request takes its place.
  __device__ Piece take(u32 number) const {
    ptx::await_copy_groups<kDepth - 1>();
    Piece piece;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit)
      piece.units[unit] = stages[number % kDepth][unit][lane_id()];
    return piece;
  }
};
