// What a dispatch records about each token that came: in the result, and in the handle.
#pragma once

#include "protocol/batch.cuh"
#include "protocol/call.cuh"
#include "stages/result.cuh"

// One choice of a token in a slot, and the row that it gets here. Making one starts its loads and
// does not read the map, so that can precede the wait for the map.
struct Delivery {
  const RowMap& map;
  const RowLayout& layout;
  int first_expert;  // This rank's, as the choices number them.
  int source;
  int k;
  Choice choice;
  int ordinal;

  __device__ int arrival() const { return map.arrival_of(source, ordinal); }
  __device__ int local_expert() const { return choice.expert() - first_expert; }

  // kNone if the choice is not for this rank.
  __device__ int expert_row() const {
    const int row = map.row_of(source, local_expert(), choice.position());
    return k < kTopK ? row : kNone;
  }

  // kNone if the choice has no row here, kDropped if that does not fit.
  __device__ int row() const { return fitted(layout.is_by_rank() ? only_row() : expert_row()); }

  // The row of `x` that the choice fills, or a negative number.
  __device__ int row_to_fill() const {
    if (!layout.is_indexed()) return row();
    return only_row() < layout.most_arrivals ? only_row() : kDropped;
  }

 private:
  __device__ int only_row() const { return k == 0 ? arrival() : kNone; }
  __device__ int fitted(int row) const { return row < layout.capacity ? row : kDropped; }
};

// Writes each row's source and weight to the result, and each token's Arrival to the handle.
struct Labels {
  const Call& call;
  const RowMap& map;
  const Result& out;
  const Handle& handle;

  __device__ Delivery delivery(const Cell& cell, int source, int k) const {
    const int first_expert = first_expert_of(call.self.rank) - first_expert_behind(call.self.rank);
    const TokenMetadata& metadata = metadata_in(cell.slot);
    return {map,
            out.layout,
            first_expert,
            source,
            k,
            Choice::load(metadata.choices[min(k, kTopK - 1)]),
            metadata.ordinal(cell.tag)};
  }

  // These two set a cell's note to the index of its Arrival in the handle. For a dense token (see
  // kDenseTokens), the thread that has waited for the cell calls the first.
  __device__ void note_dense(Cell& cell, int token, int source) const {
    cell.note = handle.dense_index(source, token);
    if (!cell.slot) handle.arrivals[cell.note].tag = 0;
  }

  // For any other token a whole warp calls this, with a lane for each source.
  template <class Batch>
  __device__ void allocate_arrivals(const Batch& batch, int token) const {
    int count = 0;
#pragma unroll 1
    for (int source = lane_id(); source < round_up(kRanks, kLanes); source += kLanes) {
      count += __popc(lanes_where(is_kept(batch.at(token, source), source)));
    }
    int next = 0;
    if (lane_id() == 0) {
      next = kDenseArrivals + atomicAdd(&call.work().arrivals, u32(count));
      handle.spans[token] = {next, count};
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
    batch.template for_each_slot_by_lanes<kChoiceLanes>(
        [&](const Cell& cell, int token, int source) {
          const int k = lane_id() % kChoiceLanes;
          // Lanes with no token choose no expert, and have no arrival.
          const Delivery own =
              cell.slot ? delivery(cell, source, k) : Delivery{map, out.layout, 0, 0, k, {}, kNone};
          await_map();
          label(cell, token, own);
        });
  }

 private:
  static constexpr int kChoiceLanes = kTopK <= 4 ? 4 : kTopK <= 8 ? 8 : kTopK <= 16 ? 16 : 32;

  __device__ void label(const Cell& cell, int token, const Delivery& own) const {
    const int k = own.k, row = own.row();
    const float weight = own.choice.weight;
    const u32 same_token = kWholeWarp >> (kLanes - kChoiceLanes) << (lane_id() - k);
    const short rows = __popc(lanes_where(row != kNone) & same_token);
    const short tag = lanes_where(row >= 0) & same_token ? cell.tag : 0;
    if (!cell.slot || k >= kTopK || !in_range(cell.note, handle.most_arrivals)) return;

    Arrival& arrival = handle.arrivals[cell.note];
    arrival.terms[k] = {row, weight};
    if (k == 0) {
      arrival.source = own.source;
      arrival.tag = tag;
      arrival.rows = rows;
    }
    if (out.layout.is_indexed()) {
      if (row >= 0) out.source[row] = own.arrival();
      return;
    }
    if (row >= 0) out.set_source(row, own.source * out.source_stride + token);
    if (!out.layout.is_by_rank()) {
      if (row >= 0) out.set_weight(row, weight);
    } else if (tag > 0) {
      const bool is_local = in_range(own.local_expert(), experts_on(call.self.rank));
      if (out.columns.have(k)) {
        const i64 entry = i64(own.arrival()) * out.columns.count() + k;
        out.set_choice(entry, is_local ? own.local_expert() : kNone, is_local ? weight : 0.0f);
      } else if (is_local && out.topk_idx) {
        report_bad_input(call.self, kTooFewColumns, k + 1);
      }
    }
  }

  // A token whose rows were all dropped takes no room in the handle, and gets no reply.
  __device__ bool is_kept(const Cell& cell, int source) const {
    if (!cell.slot) return false;
    if (map.rows_needed(out.layout) <= out.layout.capacity) return true;
#pragma unroll 1
    for (int k = 0; k < kTopK; ++k) {
      if (delivery(cell, source, k).row() >= 0) return true;
    }
    return false;
  }
};
