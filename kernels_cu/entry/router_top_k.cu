// From a token's logits to its experts and their weights. A warp takes one token.

#include "core/team.cuh"
#include "stages/replicas.cuh"

constexpr int kExperts = given::kExperts;
constexpr int kTopK = given::kTopK;
constexpr int kGroups = given::kGroups;
constexpr int kTopGroups = given::kTopGroups;
constexpr bool kIsSigmoid = given::kIsSigmoid;  // Else the scores are a softmax.
constexpr int kSlices = given::kSlices;         // The GEMM's split-K parts, summed here.
constexpr int kLogitStride = given::kLogitStride;

struct Params {
  const float* logits;      // [kSlices, tokens, kLogitStride]
  const float* logit_bias;  // [kExperts], or null. Added to the logits.
  const float* bias;        // Likewise. Added to the scores to choose, but not to weigh.
  int* topk_idx;            // [tokens, kTopK]
  float* topk_weights;
  Replicas replicas;  // With a table, `topk_idx` gets a placement's slots, not experts.
  int tokens;
  int normalizes;
  float scale;
};

__device__ constexpr int power_of_two_up_to(int n) {
  return n < 2 ? 1 : 2 * power_of_two_up_to(n / 2);
}

// The experts form kGroups equal groups, and a token chooses only within its best kTopGroups. A
// group has a few lanes, or a lane a few groups, and experts lie in the order of the lanes.
constexpr int kGroupExperts = kExperts / kGroups;
constexpr int kGroupLanes = kGroups > kLanes ? 1 : power_of_two_up_to(kLanes / kGroups);
constexpr int kLaneGroups = ceil_div(kGroups, kLanes);
constexpr int kPlacesInGroup = ceil_div(kGroupExperts, kGroupLanes);
constexpr int kPlaces = kLaneGroups * kPlacesInGroup;  // Of a lane.

// Where the warp holds an expert's score: a lane, and an index into that lane's Scores.
struct Place {
  int lane;
  int index;

  __device__ int group() const { return lane / kGroupLanes * kLaneGroups + index / kPlacesInGroup; }
  __device__ int member() const {
    return lane % kGroupLanes * kPlacesInGroup + index % kPlacesInGroup;
  }
  __device__ int expert() const { return group() * kGroupExperts + member(); }
  __device__ bool has_expert() const {
    return kLanes * kPlaces == kExperts || (group() < kGroups && member() < kGroupExperts);
  }
};

using Scores = float[kPlaces];

// visit(index, expert) for every kStep-th of this lane's places.
template <int kStep = 1, class Visit>
__device__ void for_each_own(Visit visit) {
#pragma unroll
  for (int index = 0; index < kPlaces; index += kStep) {
    if (const Place own{lane_id(), index}; own.has_expert()) visit(index, own.expert());
  }
}

// Scores as integers in the same order. NaN is the lowest, so that it is chosen last.
enum Key : u32 { kOutOfPlay = 0, kKeyOfNan = 1 };

__device__ u32 key_of(float score) {
  const u32 bits = __float_as_uint(score + 0.0f);  // The sum is never -0.
  return score != score ? kKeyOfNan : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float score_of(u32 key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// Takes the best key of all lanes out of play. A tie goes to the first.
template <int kCount>
__device__ Place take_best(u32 (&keys)[kCount]) {
  u32 own = keys[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) own = max(own, keys[i]);
  const u32 best = __reduce_max_sync(kWholeWarp, own);
  int index = kCount - 1;
#pragma unroll
  for (int i = kCount - 2; i >= 0; --i) index = keys[i] == own ? i : index;
  const int lane = first_lane(lanes_where(own == best));
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = lane == lane_id() && i == index ? kOutOfPlay : keys[i];
  return {lane, from_lane(index, lane)};
}

// A group ranks by the sum of its two best scores. Each of its lanes calls this with its share.
__device__ u32 key_of_group(const u32* keys) {
  u32 first = kOutOfPlay, second = kOutOfPlay;
  const auto merge = [&](u32 better, u32 worse) {
    second = max(min(first, better), max(second, worse));
    first = max(first, better);
  };
#pragma unroll
  for (int i = 0; i < kPlacesInGroup; ++i) merge(keys[i], kOutOfPlay);
#pragma unroll
  for (int step = 1; step < kGroupLanes; step *= 2)
    merge(__shfl_xor_sync(kWholeWarp, first, step), __shfl_xor_sync(kWholeWarp, second, step));
  return key_of(score_of(first) + (kGroupExperts > 1 ? score_of(second) : 0.0f));
}

__device__ void keep_best_groups(u32 (&keys)[kPlaces]) {
  u32 groups[kLaneGroups];
#pragma unroll
  for (int i = 0; i < kLaneGroups; ++i) {
    const Place own{lane_id(), i * kPlacesInGroup};
    const u32 key = key_of_group(keys + own.index);
    groups[i] = own.member() == 0 && own.has_expert() ? key : kOutOfPlay;
  }
  // take_best marks what it takes as kOutOfPlay, so from here on that means a group that is kept.
#pragma unroll 1
  for (int kept = 0; kept < kTopGroups; ++kept) take_best(groups);
#pragma unroll
  for (int i = 0; i < kLaneGroups; ++i) groups[i] = from_lane(groups[i], lane_id() & -kGroupLanes);
#pragma unroll
  for (int i = 0; i < kPlaces; ++i)
    keys[i] = groups[i / kPlacesInGroup] == kOutOfPlay ? keys[i] : kOutOfPlay;
}

__device__ void add_logits(Scores& logits, const Params& p, int token) {
  constexpr int kAtOnce = (kPlacesInGroup | kGroupExperts) % 4 == 0 ? 4 : 1;
  struct alignas(kAtOnce * sizeof(float)) Adjacent {
    float logits[kAtOnce];
  };
  for_each_own<kAtOnce>([&](int index, int expert) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float* row = p.logits + (i64(slice) * p.tokens + token) * kLogitStride;
      const Adjacent partial = *reinterpret_cast<const Adjacent*>(row + expert);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) logits[index + i] += partial.logits[i];
    }
  });
  if (p.logit_bias) for_each_own([&](int i, int expert) { logits[i] += p.logit_bias[expert]; });
}

__device__ void turn_into_scores(Scores& values) {
  if constexpr (kIsSigmoid) {
    for_each_own([&](int i, int) { values[i] = __fdividef(1.0f, 1.0f + expf(-values[i])); });
  } else {
    float largest = -0x1.fffffep127f, sum = 0;
    for_each_own([&](int i, int) { largest = fmaxf(largest, values[i]); });
    largest = score_of(__reduce_max_sync(kWholeWarp, key_of(largest)));
    for_each_own([&](int i, int) { sum += values[i] = expf(values[i] - largest); });
    const float factor = 1.0f / sum_of_lanes(sum);
    for_each_own([&](int i, int) { values[i] *= factor; });
  }
}

// The whole warp calls this, and each lane may ask for a different place.
__device__ float score_at(const Scores& scores, Place place) {
  float found = 0;
#pragma unroll
  for (int i = 0; i < kPlaces; ++i) {
    const float score = from_lane(scores[i], place.lane);
    if (place.index == i) found = score;
  }
  return found;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    router_top_k(const __grid_constant__ Params p) {
  const int token = blockIdx.x * Block::kWarps + Block::warp(), k = lane_id();
  Block::prefetch(p.bias, kExperts * sizeof(float));
  Block::prefetch(p.logit_bias, kExperts * sizeof(float));
  Block::prefetch(p.replicas.of_expert, kExperts * sizeof(u32));
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  if (token >= p.tokens) return;

  Scores biases = {}, scores = {};
  if (p.bias) for_each_own([&](int i, int expert) { biases[i] = p.bias[expert]; });
  add_logits(scores, p, token);
  turn_into_scores(scores);
  u32 keys[kPlaces] = {};
  for_each_own([&](int i, int) { keys[i] = key_of(scores[i] + biases[i]); });
  if constexpr (kTopGroups < kGroups) keep_best_groups(keys);

  Place chosen{};
#pragma unroll 1
  for (int choice = 0; choice < kTopK; ++choice) {
    const Place best = take_best(keys);
    if (k == choice) chosen = best;
  }
  float weight = score_at(scores, chosen);
  // The small term avoids 0 / 0, since sigmoids can all be 0.
  if (p.normalizes) weight /= sum_of_lanes(k < kTopK ? weight : 0.0f) + 1e-20f;
  if (k >= kTopK) return;
  const int expert = chosen.expert();
  p.topk_idx[token * kTopK + k] = p.replicas.of_expert ? p.replicas.assign(expert, token) : expert;
  p.topk_weights[token * kTopK + k] = weight * p.scale;
}
