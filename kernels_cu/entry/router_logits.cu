// A router's logits in plain float32, for dtypes that tensor cores would round; other logits come
// from grouped_gemm.cu. A warp takes a few tokens and a few experts at a time.

#include "arch/convert.cuh"
#include "core/team.cuh"

constexpr int kHidden = given::kHidden;
constexpr int kExperts = given::kExperts;
constexpr int kLogitStride = given::kLogitStride;

enum Dtype { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2 };

struct Params {
  const void* x;       // [tokens, kHidden]
  const void* weight;  // [kExperts, kHidden]
  float* logits;       // [tokens, kLogitStride]
  int tokens;
};

constexpr int kAtOnce = 8;
constexpr int kExpertRuns = ceil_div(kExperts, kAtOnce);

template <int kDtype>
__device__ float channel_at(const void* matrix, int row, int channel) {
  const i64 index = i64(row) * kHidden + channel;
  if constexpr (kDtype == kFloat32) return static_cast<const float*>(matrix)[index];
  const u16 bits = static_cast<const u16*>(matrix)[index];
  return kDtype == kBfloat16 ? __uint_as_float(u32(bits) << 16) : ptx::from_float16(bits);
}

__device__ void multiply(const Params& p, int first_token, int first_expert) {
  float sums[kAtOnce][kAtOnce] = {};
  for (int channel = lane_id(); channel < kHidden; channel += kLanes) {
    float x[kAtOnce], weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x[i] = channel_at<given::kTokenDtype>(p.x, min(first_token + i, p.tokens - 1), channel);
      weights[i] =
          channel_at<given::kWeightDtype>(p.weight, min(first_expert + i, kExperts - 1), channel);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kAtOnce; ++i) {
      float& sum = sums[i / kAtOnce][i % kAtOnce];
      sum = fmaf(x[i / kAtOnce], weights[i % kAtOnce], sum);
    }
  }
#pragma unroll
  for (int i = 0; i < kAtOnce * kAtOnce; ++i) {
    const int token = first_token + i / kAtOnce, expert = first_expert + i % kAtOnce;
    if (token >= p.tokens || expert >= kExperts) continue;
    const float logit = sum_of_lanes(sums[i / kAtOnce][i % kAtOnce]);
    if (lane_id() == 0) p.logits[i64(token) * kLogitStride + expert] = logit;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    router_logits(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  const i64 items = i64(ceil_div(p.tokens, kAtOnce)) * kExpertRuns;
  for (i64 item = blockIdx.x * Block::kWarps + Block::warp(); item < items;
       item += Block::grid_warps()) {
    multiply(p, item / kExpertRuns * kAtOnce, item % kExpertRuns * kAtOnce);
  }
}
