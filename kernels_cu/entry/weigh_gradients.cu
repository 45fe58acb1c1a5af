// The backward pass of a combine's weighted sum, once each row has its token's gradient. A warp
// takes one row at a time, and never touches one that holds no token.

#include "core/team.cuh"
#include "format/elements.cuh"

constexpr int kVectors = given::kHidden / kVectorChannels;

struct Params {
  Vector* rows;       // [capacity, kHidden]: the tokens' gradients, which become those of y.
  const Vector* y;    // Null if the weights need no gradient. So is `of_weights`.
  const int* source;  // [capacity], like the next two.
  const float* weights;
  float* of_weights;
  int capacity;
};

// Returns the row's dot product with that of y, from before it is weighted.
__device__ float weigh(const Params& p, i64 row) {
  const float weight = p.weights[row];
  float product = 0;
#pragma unroll 4
  for (int vector = lane_id(); vector < kVectors; vector += kLanes) {
    const i64 index = row * kVectors + vector;
    const Vector gradient = p.rows[index], y = p.y ? p.y[index] : Vector{};
    float weighted[kVectorChannels];
#pragma unroll
    for (int i = 0; i < kVectorChannels; ++i) {
      product = fmaf(channel_of(gradient, i), channel_of(y, i), product);
      weighted[i] = channel_of(gradient, i) * weight;
    }
    p.rows[index] = to_vector(weighted);
  }
  return sum_of_lanes(product);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    weigh_gradients(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  for (int row = Block::spare_warp(); row < p.capacity; row += Block::grid_warps()) {
    const float product = p.source[row] < 0 ? 0.0f : weigh(p, row);
    if (p.y && lane_id() == 0) p.of_weights[row] = product;
  }
}
