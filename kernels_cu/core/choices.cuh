// The caller's top-k ids and weights. Choice k of a token is entry `token * kTopK + k`.
#pragma once

#include "arch/memory.cuh"
#include "core/placement.cuh"
#include "core/warp.cuh"

// In an arena kTopK is only a bound: a call may have fewer choices, and each rank another number.
// The missing ones read as kNone.
constexpr bool kPadsChoices = given::kPadsChoices;

// The width of a caller's matrix of choices, which can be less than kTopK if those are padded.
struct Columns {
  int actual;

  __device__ int count() const { return kPadsChoices ? actual : kTopK; }
  __device__ bool have(u32 entry) const { return !kPadsChoices || entry % kTopK < actual; }
  // Where the entry lies in the matrix. Padding maps to its token's last, so it is safe to load.
  __device__ int index_of(u32 entry) const {
    return kPadsChoices ? entry / kTopK * actual + min(entry % kTopK, u32(actual - 1)) : entry;
  }
};

// The caller's topk_idx. Indexing it with an entry gives an id that has not been checked.
struct Ids {
  const void* data;       // [rows, columns]
  const int* live_count;  // Null if all rows hold a token.
  int rows;
  int first;     // These rows are a piece of a batch, from this row on.
  int all_rows;  // Of that batch, which `live_count` is about.
  int are_wide;  // int64, not int32.
  Columns columns;

  __device__ int asked_count() const { return live_count ? *live_count : all_rows; }
  __device__ int count() const {
    return live_count ? clamp(*live_count, first, first + rows) - first : rows;
  }
  __device__ int row_bytes() const {
    return columns.count() * (are_wide ? sizeof(i64) : sizeof(int));
  }
  __device__ Run all() const { return {0, count()}; }

  __device__ i64 operator[](int entry) const {
    // Without a branch, so that the loads of several entries are in flight together.
    const int* words = static_cast<const int*>(data) + (columns.index_of(entry) << are_wide);
    const int low = ptx::load_early(words), high = ptx::load_early(words + are_wide);
    return columns.have(entry) ? i64(u64(are_wide ? high : low >> 31) << 32 | u32(low)) : kNone;
  }
};

// The caller's own count of its choices for each expert.
struct GivenCounts {
  const int* data;  // [kExperts], or null.
  int are_wide;     // int64, not int32.

  __device__ int operator[](int expert) const { return data[expert << are_wide]; }
};

// Where tokens go, and with what weights.
struct Routing {
  Ids ids;
  const float* weights;  // [rows, weight_columns], or null for ones.
  Columns weight_columns;

  __device__ float weight(int entry) const {
    return weights ? weights[weight_columns.index_of(entry)] : 1.0f;
  }
};
