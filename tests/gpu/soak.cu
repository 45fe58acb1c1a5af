// A soak's inputs, experts and checks, all on the GPU. Every value follows from a hash of the step,
// the rank and the token, and is a small integer: FP8 and bfloat16 hold it and all its sums
// exactly.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Tally {
  u64 steps, rows_checked, tokens_checked, mismatches;
};

__device__ u32 mix(u64 step, u32 a, u32 b, u32 c) {
  u64 h = (step + 1) * 0x9e3779b97f4a7c15ull + (u64(a) << 48 | u64(b) << 24 | c);
  for (int round = 0; round < 2; ++round) h = (h ^ h >> 32) * 0xd6e8feb86659fd93ull;
  return h >> 32;
}

__device__ int value_of(u64 step, int rank, int token, int channel) {
  return int(mix(step, rank, token, channel) % 15) - 7;
}

// Now and then -1, and now and then a repeat.
__device__ int expert_of(u64 step, int rank, int token, int k) {
  return max(int(mix(step, rank, token, HIDDEN + k) % (EXPERTS + 4)) - 4, -1);
}

__device__ int tokens_of(u64 step, int rank, int rows) {
  return mix(step, rank, 1 << 20, 0) % (rows + 1);
}
__device__ int factor_of(int expert) { return expert < 0 ? 0 : expert % 7 + 1; }
__device__ float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
__device__ u16 narrow(float value) { return __float_as_uint(value) >> 16; }

__device__ float from_e4m3(unsigned char bits) {
  const float magnitude = bits & 0x78 ? ldexpf(8 + (bits & 7), (bits >> 3 & 15) - 10) : 0;
  return bits & 0x80 ? -magnitude : magnitude;
}

// One thread. One step in sixteen is held back, by up to a quarter of a millisecond.
extern "C" __global__ void begin_step(Tally* tally, int* num_tokens, int rank, int rows) {
  const u64 step = ++tally->steps;
  *num_tokens = tokens_of(step, rank, rows);
  const u32 delay = mix(step, rank, 1 << 21, 0);
  if (delay % 16 == 0) __nanosleep(delay >> 14);
}

// This and the next two have a block for each row, and a thread for each channel.
extern "C" __global__ void make_tokens(const Tally* tally, u16* x, int* ids, int rank) {
  const int token = blockIdx.x, i = threadIdx.x;
  x[token * HIDDEN + i] = narrow(value_of(tally->steps, rank, token, i));
  if (i < TOP_K) ids[token * TOP_K + i] = expert_of(tally->steps, rank, token, i);
}

// `ids` is null unless this is the rank layout, and `scales` unless the rows are FP8.
extern "C" __global__ void run_experts(Tally* tally, const void* x, const float* scales,
                                       const int* source, const int* offsets, const int* ids,
                                       const float* weights, u16* y, int first_expert) {
  const int row = blockIdx.x, i = threadIdx.x, at = row * HIDDEN + i;
  if (source[row] < 0) return;
  const float value = scales ? from_e4m3(static_cast<const unsigned char*>(x)[at]) * scales[row]
                             : widen(static_cast<const u16*>(x)[at]);
  if (value != value_of(tally->steps, source[row] / MAX_TOKENS, source[row] % MAX_TOKENS, i)) {
    atomicAdd(&tally->mismatches, 1);
  }
  if (i == 0) atomicAdd(&tally->rows_checked, 1);

  float factor = 0;
  if (ids) {
    for (int k = row * TOP_K; k < (row + 1) * TOP_K; ++k) {
      if (ids[k] >= 0) factor += weights[k] * factor_of(first_expert + ids[k]);
    }
  } else {
    int expert = 0;
    while (offsets[expert + 1] <= row) ++expert;
    factor = factor_of(first_expert + expert);
  }
  y[at] = narrow(value * factor);
}

extern "C" __global__ void check_sums(Tally* tally, u16* out, int rank) {
  const int token = blockIdx.x, i = threadIdx.x;
  const u64 step = tally->steps;
  int factor = 0;
  for (int k = 0; k < TOP_K && token < tokens_of(step, rank, gridDim.x); ++k) {
    factor += factor_of(expert_of(step, rank, token, k));
  }
  if (widen(out[token * HIDDEN + i]) != value_of(step, rank, token, i) * factor) {
    atomicAdd(&tally->mismatches, 1);
  }
  if (i == 0) atomicAdd(&tally->tokens_checked, 1);
  out[token * HIDDEN + i] = 0xffff;
}
