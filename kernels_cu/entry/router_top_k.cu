// From a token's logits to its experts and their weights. A warp takes one token.

#include "core/team.cuh"

constexpr int kExperts = given::kExperts;
constexpr int kTopK = given::kTopK;
constexpr int kGroups = given::kGroups;
constexpr int kTopGroups = given::kTopGroups;
constexpr bool kIsSigmoid = given::kIsSigmoid;  // Else the scores are a softmax.
constexpr int kSlices = given::kSlices;         // A logit comes as so many partial sums.
constexpr int kLogitStride = given::kLogitStride;

struct Params {
  const float* logits;      // [kSlices, tokens, kLogitStride]
  const float* logit_bias;  // [kExperts], or null. So is the next.
  const float* bias;        // For choosing only.
  int* topk_idx;            // [tokens, kTopK]
  float* topk_weights;
  int tokens;
  int normalizes;
  float scale;
};

constexpr int kGroupExperts = kExperts / kGroups;

// So many values over a warp: lane i holds numbers i, i + 32 and so on.
template <class T, int kCount>
struct Spread {
  static constexpr int kEach = ceil_div(kCount, kLanes);
  T own[kEach] = {};

  // visit(value, its number)
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int number = i * kLanes + lane_id();
      if (kCount % kLanes == 0 || number < kCount) visit(own[i], number);
    }
  }

  // Each lane may ask for another.
  __device__ T operator[](int number) const {
    T found = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const T value = from_lane(own[i], number);
      if (number / kLanes == i) found = value;
    }
    return found;
  }
};

// Scores as integers in the same order. NaN is the lowest, so that it is chosen last.
enum Key : u32 { kOutOfPlay = 0, kKeyOfNan = 1 };

__device__ u32 key_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);  // The sum is never -0.
  return score != score ? kKeyOfNan : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float score_of(u32 key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

struct Best {
  u32 key;
  int number;
};

// Takes the best of those that are in `among` out of play. A tie goes to the lowest number.
template <int kCount>
__device__ Best take_best(Spread<u32, kCount>& keys, Run among = {0, kCount}) {
  Best own{kOutOfPlay, kCount};
  keys.for_each([&](u32 key, int number) {
    if (among.has(number) && key > own.key) own = {key, number};
  });
  const u32 key = __reduce_max_sync(kWholeWarp, own.key);
  const int best = __reduce_min_sync(kWholeWarp, own.key == key ? own.number : kCount);
  keys.for_each([&](u32& each, int number) { each = number == best ? kOutOfPlay : each; });
  return {key, best};
}

// A group ranks by the sum of its two best scores.
__device__ void keep_best_groups(Spread<u32, kExperts>& keys) {
  Spread<u32, kGroups> groups;
  auto left = keys;
  constexpr int kUnrolled = kGroups * kExperts <= 4096 ? kGroups : 1;
#pragma unroll kUnrolled
  for (int group = 0; group < kGroups; ++group) {
    const Run members{group * kGroupExperts, (group + 1) * kGroupExperts};
    float sum = score_of(take_best(left, members).key);
    if (kGroupExperts > 1) sum += score_of(take_best(left, members).key);
    groups.for_each([&](u32& key, int number) { key = number == group ? key_of(sum) : key; });
  }
#pragma unroll 1
  for (int kept = 0; kept < kTopGroups; ++kept) take_best(groups);
#pragma unroll
  for (int i = 0; i < keys.kEach; ++i) {
    const bool is_kept = groups[(i * kLanes + lane_id()) / kGroupExperts] == kOutOfPlay;
    if (!is_kept) keys.own[i] = kOutOfPlay;
  }
}

__device__ Spread<float, kExperts> scores_of(const Params& p, int token) {
  Spread<float, kExperts> scores;
  scores.for_each([&](float& logit, int expert) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      logit += p.logits[(i64(slice) * p.tokens + token) * kLogitStride + expert];
  });
  if (p.logit_bias)
    scores.for_each([&](float& logit, int expert) { logit += p.logit_bias[expert]; });
  if constexpr (kIsSigmoid) {
    scores.for_each([](float& value, int) { value = __fdividef(1.0f, 1.0f + expf(-value)); });
  } else {
    float largest = -0x1.fffffep127f, sum = 0;
    scores.for_each([&](float logit, int) { largest = fmaxf(largest, logit); });
    largest = largest_among<kLanes>(largest);
    scores.for_each([&](float& value, int) { sum += value = expf(value - largest); });
    const float factor = 1.0f / sum_of_lanes(sum);
    scores.for_each([&](float& value, int) { value *= factor; });
  }
  return scores;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    router_top_k(const __grid_constant__ Params p) {
  const int token = blockIdx.x * Block::kWarps + Block::warp(), k = lane_id();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  if (token >= p.tokens) return;

  Spread<float, kExperts> biases;
  if (p.bias) biases.for_each([&](float& bias, int expert) { bias = p.bias[expert]; });
  const auto scores = scores_of(p, token);
  Spread<u32, kExperts> keys;
#pragma unroll
  for (int i = 0; i < keys.kEach; ++i) keys.own[i] = key_of(scores.own[i] + biases.own[i]);
  if constexpr (kTopGroups < kGroups) keep_best_groups(keys);

  int expert = 0;
#pragma unroll 1
  for (int choice = 0; choice < kTopK; ++choice) {
    const int best = take_best(keys).number;
    if (k == choice) expert = best;
  }
  float weight = scores[expert];
  // Sigmoids can all be 0.
  if (p.normalizes) weight /= sum_of_lanes(k < kTopK ? weight : 0.0f) + 1e-20f;
  if (k >= kTopK) return;
  p.topk_idx[token * kTopK + k] = expert;
  p.topk_weights[token * kTopK + k] = weight * p.scale;
}
