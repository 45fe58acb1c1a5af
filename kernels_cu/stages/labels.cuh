// What a dispatch records about each token that came: in the result, and in the handle.
#pragma once

#include "protocol/batch.cuh"
#include "protocol/call.cuh"
#include "stages/result.cuh"

// A token in a slot.
struct Delivery {
  const RowMap& map;
  const RowLayout& layout;
  const TokenMetadata& metadata;
  int first_expert;  // This rank's, as the choices number them.
  int source;
  int tag;

  __device__ int arrival() const { return map.arrival_of(source, metadata.ordinal(tag)); }

  // kNone if that choice is not for this rank.
  __device__ int expert_row(const Choice& choice) const {
    return map.row_of(source, choice.expert() - first_expert, choice.position());
  }

  // The row for choice k: kNone if it has none here, kDropped if that does not fit.
  __device__ int row(int k, const Choice& choice) const {
    const int row = !layout.is_by_rank() ? expert_row(choice) : k == 0 ? arrival() : kNone;
    return row < layout.capacity ? row : kDropped;
  }

  __device__ bool has_a_row() const {
    for (int k = 0; k < kTopK; ++k) {
      if (row(k, metadata.choices[k]) >= 0) return true;
    }
    return false;
  }
};

struct Labels {
  const Call& call;
  const RowMap& map;
  const Result& out;
  const Handle& handle;

  __device__ Delivery delivery(const Cell& cell, int source) const {
    const int first_expert = first_expert_of(call.self.rank) - first_expert_behind(call.self.rank);
    return {map, out.layout, metadata_in(cell.slot), first_expert, source, cell.tag};
  }

  // The whole warp labels one token number, with a lane for each source.
  template <class Team>
  __device__ void label(const Batch<Team>& batch, int token) const {
    int next = handle.is_dense(token) ? 0 : make_room(batch, token);
#pragma unroll 1
    for (int base = batch.links.begin; base < batch.links.end; base += kLanes) {
      const int source = base + lane_id();
      const Cell cell = batch.at(token, source);
      const u32 kept = lanes_where(is_kept(cell, source));
      int index = handle.dense_index(source, token);
      if (!handle.is_dense(token)) index = next + count_below(kept, lane_id());
      next += __popc(kept);
      if (kept >> lane_id() & 1) {
        label(delivery(cell, source), token, index);
      } else if (handle.is_dense(token) && source < batch.links.end) {
        handle.arrivals()[index].tag = 0;
      }
    }
  }

 private:
  // A token whose rows were all dropped takes no room in the handle, and gets no reply.
  __device__ bool is_kept(const Cell& cell, int source) const {
    if (!cell.slot) return false;
    return map.rows_needed(out.layout) <= out.layout.capacity || delivery(cell, source).has_a_row();
  }

  // Returns the index of the token's first arrival.
  template <class Team>
  __device__ int make_room(const Batch<Team>& batch, int token) const {
    int count = 0;
#pragma unroll 1
    for (int base = 0; base < kRanks; base += kLanes) {
      count += __popc(lanes_where(is_kept(batch.at(token, base + lane_id()), base + lane_id())));
    }
    int first = 0;
    if (lane_id() == 0) {
      first = kDenseArrivals + atomicAdd(&call.work().arrivals, u32(count));
      handle->spans[token] = {first, count};
    }
    return from_lane(first, 0);
  }

  __device__ void label(const Delivery& delivery, int token, int index) const {
    if (index >= handle.most_arrivals) return;
    Arrival& arrival = handle.arrivals()[index];
    const bool by_rank = out.layout.is_by_rank();
    const int only_row = by_rank ? delivery.row(0, {}) : kNone;
    short rows = 0;
    // A few at a time, since a load cannot pass the stores before it.
    constexpr int kInFlight = kTopK < 8 ? kTopK : 8;
#pragma unroll 1
    for (int base = 0; base < kTopK; base += kInFlight) {
      Choice choices[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        choices[i] = delivery.metadata.choices[min(base + i, kTopK - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int k = base + i;
        if (k >= kTopK) break;
        const int row = !by_rank ? delivery.row(k, choices[i]) : k == 0 ? only_row : kNone;
        arrival.terms[k] = {row, choices[i].weight};
        rows += row != kNone;
        if (row >= 0) out.source[row] = delivery.source * kMaxTokens + token;
        if (row >= 0 && !by_rank) out.topk_weights[row] = choices[i].weight;
        if (only_row < 0) continue;
        const bool is_here = delivery.expert_row(choices[i]) != kNone;
        out.topk_idx[i64(only_row) * kTopK + k] =
            is_here ? choices[i].expert() - delivery.first_expert : kNone;
        out.topk_weights[i64(only_row) * kTopK + k] = is_here ? choices[i].weight : 0.0f;
      }
    }
    arrival.source = delivery.source;
    arrival.tag = delivery.tag;
    arrival.rows = rows;
  }
};
