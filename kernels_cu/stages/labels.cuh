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

  // The row of `x` that choice k fills, or kNone.
  __device__ int row_to_fill(int k, const Choice& choice) const {
    if (layout.is_indexed()) return k == 0 ? arrival() : kNone;
    return k < kTopK ? max(row(k, choice), kNone) : kNone;
  }

  __device__ bool has_a_row() const {
#pragma unroll 1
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

  // A cell's note is the index of its arrival in the handle. For a dense token, the thread that has
  // waited for the cell calls this.
  __device__ void note_dense(Cell& cell, int token, int source) const {
    cell.note = handle.dense_index(source, token);
    if (!cell.slot) handle.arrivals()[cell.note].tag = 0;
  }

  // For any other token a whole warp calls this, with a lane for each source.
  template <class Batch>
  __device__ void make_room(const Batch& batch, int token) const {
    int count = 0;
#pragma unroll 1
    for (int source = lane_id(); source < round_up(kRanks, kLanes); source += kLanes) {
      count += __popc(lanes_where(is_kept(batch.at(token, source), source)));
    }
    int next = 0;
    if (lane_id() == 0) {
      next = kDenseArrivals + atomicAdd(&call.work().arrivals, u32(count));
      handle->spans[token] = {next, count};
    }
    next = from_lane(next, 0);
#pragma unroll 1
    for (int source = lane_id(); source < round_up(kRanks, kLanes); source += kLanes) {
      const u32 kept = lanes_where(is_kept(batch.at(token, source), source));
      if (source < kRanks) {
        batch.cells[batch.index_of(token, source)].note =
            kept >> lane_id() & 1 ? next + count_below(kept, lane_id()) : kNone;
      }
      next += __popc(kept);
    }
  }

  // A lane for each choice of each token in a slot. The map is not read before await_map().
  template <class Batch, class AwaitMap>
  __device__ void label(const Batch& batch, AwaitMap await_map) const {
    batch.template for_each_slot_by_lanes<kChoiceLanes>([&](const Cell& cell, int token,
                                                            int source) {
      const int k = lane_id() % kChoiceLanes;
      const Choice choice = cell.slot && k < kTopK ? metadata_in(cell.slot).choices[k] : Choice{};
      await_map();
      label(cell, token, source, choice);
    });
  }

 private:
  static constexpr int kChoiceLanes = kTopK <= 4 ? 4 : kTopK <= 8 ? 8 : kTopK <= 16 ? 16 : 32;

  __device__ void label(const Cell& cell, int token, int source, const Choice& choice) const {
    const int k = lane_id() % kChoiceLanes;
    const bool is_choice = cell.slot && k < kTopK, by_rank = out.layout.is_by_rank();
    int row = kNone, local_expert = kNone;
    const float weight = choice.weight;
    if (is_choice) {
      const Delivery own = delivery(cell, source);
      row = own.row(k, choice);
      if (by_rank && own.expert_row(choice) != kNone)
        local_expert = choice.expert() - own.first_expert;
    }
    const u32 same_token = kWholeWarp >> (kLanes - kChoiceLanes) << (lane_id() - k);
    const short rows = __popc(lanes_where(row != kNone) & same_token);
    const short tag = lanes_where(row >= 0) & same_token ? cell.tag : 0;
    const int only_row = by_rank ? from_lane(row, lane_id() - k) : kNone;
    if (!is_choice || !in_range(cell.note, handle.most_arrivals)) return;

    Arrival& arrival = handle.arrivals()[cell.note];
    arrival.terms[k] = {row, weight};
    if (k == 0) {
      arrival.source = source;
      arrival.tag = tag;
      arrival.rows = rows;
    }
    if (out.layout.is_indexed()) {
      if (row >= 0) out.source[row] = delivery(cell, source).arrival();
      return;
    }
    if (row >= 0) out.source[row] = source * kMaxTokens + token;
    if (row >= 0 && !by_rank) out.topk_weights[row] = weight;
    if (only_row < 0) return;
    out.topk_idx[i64(only_row) * kTopK + k] = local_expert;
    out.topk_weights[i64(only_row) * kTopK + k] = local_expert == kNone ? 0.0f : weight;
  }

  // A token whose rows were all dropped takes no room in the handle, and gets no reply.
  __device__ bool is_kept(const Cell& cell, int source) const {
    if (!cell.slot) return false;
    return map.rows_needed(out.layout) <= out.layout.capacity || delivery(cell, source).has_a_row();
  }
};
