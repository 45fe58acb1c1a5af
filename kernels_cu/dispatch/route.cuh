// Where a token goes: its slot in each rank's mailbox and, in a direct dispatch, its rows.
#pragma once

#include "common/tally.cuh"
#include "dispatch/message.cuh"
#include "dispatch/row_layout.cuh"
#include "exchange/exchange.cuh"

// Every rank's result, for a direct dispatch.
struct Targets {
  const u64* results;  // [kRanks] addresses of x, as mapped here.
  i64 scales_offset;
  RowLayout layout;
};

// For each bin, the row at which this rank's tokens start. It follows any stages.
__device__ inline int* first_rows() {
  return reinterpret_cast<int*>(ptx::dynamic_shared() + kSharedBytes) - kBins;
}

// The whole block works out first_rows from the announcements, as each receiver's RowMap will.
__device__ inline void find_first_rows(const Receive& announced, const RowLayout& layout) {
  struct Count {
    int before_us = 0, total = 0;
  };
  const auto count_of = [&](int bin) {
    Count count;
#pragma unroll 8
    for (int source = 0; source < kRanks; ++source) {
      const int tokens = reinterpret_cast<const int*>(announced.mailbox(source))[bin];
      if (source == announced.self.rank) count.before_us = count.total;
      count.total += clamp(tokens, 0, kMaxTokens);
    }
    return count;
  };
  for (int rank = warp_id(); rank < kRanks; rank += kWarps) {
    if (layout.is_by_rank()) {
      if (lane_id() == 0) first_rows()[bin_of_rank(rank)] = count_of(bin_of_rank(rank)).before_us;
      continue;
    }
    RunningSum rows;
    for (int base = 0; base < experts_on(rank); base += kLanes) {
      const bool is_expert = base + lane_id() < experts_on(rank);
      const int expert = first_expert_of(rank) + base + lane_id();
      const Count count = is_expert ? count_of(expert) : Count{};
      const int first = rows.add(is_expert ? layout.span_of(count.total) : 0);
      if (is_expert) first_rows()[expert] = first + count.before_us;
    }
  }
  __syncthreads();
}

// Lane k holds the token's choice number k. Addresses are in a peer's memory or an outbox.
struct Route {
  int expert = kNone;
  int rank = kNone;
  int slot_index = 0;
  int position = 0;  // Among this rank's tokens for the expert.
  int hop = kNone;   // To whom the token is handed: that rank, or the relay for its node.
  int hop_slot_index = 0;
  bool leads = false;    // This is the token's first choice with that hop.
  char* slot = nullptr;  // Null if the hop is lost.
  // Set in one lane for each hop: a token crosses a link once, however many experts it meets.
  char* payload = nullptr;
  char* scales = nullptr;

  __device__ Route(const Send& send, const Targets& targets, const Tally& tally, int in_window) {
    if (lane_id() < kTopK) expert = tally.experts[in_window * kTopK + lane_id()];
    if (expert != kNone) {
      rank = rank_of(expert);
      hop = next_hop(send.self.rank, rank);
      char* message = send.message_for(hop);
      hop_slot_index = slot_index = tally.position(bin_of_rank(rank), in_window);
      if (is_forwarded(send.self.rank, rank)) {
        hop_slot_index = tally.position(bin_of_node(node_of(rank)), in_window);
      }
      position = tally.position(expert, in_window);
      if (message) slot = message + offset_of_slot(hop_slot_index);
    }
    const u32 same_hop = lanes_sharing(hop);
    leads = first_lane(same_hop) == lane_id() && hop != kNone;
    if (leads && slot && kScalesInSlot) scales = slot + kScalesOffset;
    if constexpr (kDirect) {
      aim_at_result(targets, same_hop);
    } else if (leads) {
      payload = slot;
    }
  }

  // Where a sum for the token will come back, in one lane for each sum. The whole warp calls this.
  __device__ Place reply() const {
    if constexpr (kRelaysSum || !kForward) return leads ? Place::of(hop, hop_slot_index) : Place{};
    const bool is_first = first_lane(lanes_sharing(rank)) == lane_id() && rank != kNone;
    return is_first ? Place::of(rank, slot_index) : Place{};
  }

  // The row goes to this rank's own mailbox instead, once for all ranks.
  __device__ void keep_row(const Send& send, int token) {
    char* kept = send.mailbox_in(send.own_buffer(), send.self.rank) + offset_of_slot(token);
    const bool writes = first_lane(lanes_where(leads)) == lane_id();
    payload = writes ? kept : nullptr;
    scales = writes ? kept + kScalesOffset : nullptr;
  }

 private:
  // At the first of the token's rows that fits. The receiver copies it from there to the others.
  __device__ void aim_at_result(const Targets& targets, u32 same_rank) {
    int row = kNone;
    if (slot && targets.layout.is_by_rank()) {
      row = first_rows()[bin_of_rank(rank)] + slot_index;
    } else if (slot) {
      row = first_rows()[expert] + position;
    }
    const u32 fitting = lanes_where(in_range(row, targets.layout.capacity));
    if (first_lane(same_rank & fitting) != lane_id()) return;
    char* result = reinterpret_cast<char*>(targets.results[rank]);
    payload = result + i64(row) * kPayloadBytes;
    if (!kScalesInSlot) scales = result + targets.scales_offset + i64(row) * kScaleBytes;
  }
};
