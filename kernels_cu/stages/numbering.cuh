// Each token's place among this rank's tokens for an expert, and for a rank.
//
// Places are prefix sums in token order and never an atomic's return value, so the order of rows is
// fixed. In a short dispatch every block works them out for itself. Before a longer one two kernels
// write them into the handle, which keeps the work linear in the number of tokens.
#pragma once

#include "stages/handle.cuh"

// One of a token's top-k choices, at its sender.
struct Numbered {
  int expert = kNone;
  int position = 0;  // Among this rank's tokens for that expert.
  int ordinal = 0;   // Among those for that expert's rank.
  float weight = 0.0f;

  // `marked` counts from the tally's first token.
  __device__ static Numbered from(const Tally& tally, int marked, int k, float weight) {
    const int expert = tally.experts[marked * kTopK + k];
    if (expert == kNone) return {kNone, 0, 0, weight};
    return {expert, tally.position(expert, marked),
            tally.position(bin_of_rank(rank_of(expert)), marked), weight};
  }

  __device__ static Numbered from(const Handle& handle, int entry) {
    return {handle.experts[entry], handle.positions[entry], handle.ordinals[entry],
            handle.weights[entry]};
  }

  __device__ void record(const Handle& handle, int entry) const {
    handle.experts[entry] = expert;
    handle.positions[entry] = position;
    handle.ordinals[entry] = ordinal;
    handle.weights[entry] = weight;
  }
};

// One thread calls this.
__device__ inline void record_count(const Endpoint& self, const Ids& ids, const Handle& handle) {
  if (!in_range(ids.asked_count(), ids.all_rows + 1))
    report_bad_input(self, kBadTokenCount, ids.asked_count());
  handle->summary.num_tokens = ids.count();
  handle->summary.rows_of_x = ids.rows;
}

// Every block finds the same ids, so one reports them.
static __device__ __noinline__ void reject(const Endpoint& self, i64 id) {
  if (blockIdx.x == 0) report_bad_input(self, kBadExpert, id);
}

// The choices, positions and totals of this rank's tokens: from the block's own tally, or from the
// handle if number_tokens.cu has run. The whole block makes it ready.
struct Numbering {
  const Routing& routing;
  const Handle& handle;
  Tally& tally;
  bool is_in_handle;
  int num_tokens = 0;  // From `prepare` on.

  // Comes first. Only for a count of tokens on the device does it wait for the previous kernel.
  __device__ void prepare(int warp) {
    num_tokens = routing.ids.rows;
    if (is_in_handle) {
      ptx::await_previous_kernel();
      num_tokens = clamp(handle->summary.num_tokens, 0, num_tokens);
      return;
    }
    tally.clear<Block>();
    if (LastWarp::has_warp(warp)) {
      LastWarp::prefetch(routing.ids.data, num_tokens * routing.ids.row_bytes());
      LastWarp::prefetch(routing.weights,
                         num_tokens * routing.weight_columns.count() * sizeof(float));
    }
    if (routing.ids.live_count) {
      ptx::await_previous_kernel();
      num_tokens = routing.ids.count();
    }
  }

  // The whole team calls this. A barrier must follow.
  template <class Team>
  __device__ void mark(const Endpoint& self) const {
    if (is_in_handle) return;
    tally.mark<Team>(routing.ids, {0, num_tokens}, [&](int, i64 id) { reject(self, id); });
  }

  __device__ int total(int bin) const {
    return is_in_handle ? handle->totals[bin] : tally.total(bin);
  }

  __device__ int expert(int token, int k) const {
    return is_in_handle ? handle.experts[token * kTopK + k] : tally.experts[token * kTopK + k];
  }

  // 1 + the first of the token's choices that is among those experts, or 0.
  __device__ short tag(int token, Run wanted) const {
    const auto among = [&](const auto* experts) {
      short found = 0;
#pragma unroll 8
      for (int k = kTopK - 1; k >= 0; --k) {
        if (wanted.has(experts[token * kTopK + k])) found = k + 1;
      }
      return found;
    };
    return is_in_handle ? among(handle.experts) : among(tally.experts);
  }

  __device__ Numbered choice(int token, int k, float weight) const {
    return is_in_handle ? Numbered::from(handle, token * kTopK + k)
                        : Numbered::from(tally, token, k, weight);
  }
};
