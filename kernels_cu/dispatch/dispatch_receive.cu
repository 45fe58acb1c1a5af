// Dispatch's receive: waits for every source, then labels each token's rows in the result and
// copies the token there: from its slot, from a sender that kept it, or in a direct dispatch from
// the one row that the sender filled.

#include "common/row_copy.cuh"
#include "dispatch/result.cuh"
#include "exchange/cache.cuh"
#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  Result out;
  Routing routing;
  int count_only;  // Stop after working out the rows needed.
  int zero_unused;
  Signature signature;
};

using Copy = RowCopy<kPayloadBytes>;

// In the rank layout the caller sums a rank's experts, so an exact reduction has no such replies.
__device__ bool replies_per_expert(const Params& p) { return kExact && !p.out.layout.is_by_rank(); }

__device__ const Header& header_of(const Receive& receive, int source) {
  return *reinterpret_cast<const Header*>(receive.mailbox(source));
}

// A token in a mailbox.
struct Delivery {
  int turn;
  int arrival;
  int source;
  int slot_index;
  const char* slot;

  __device__ Delivery(const Receive& receive, const RowMap& map, int turn)
      : turn(turn),
        arrival(map.arrival_in_turn(turn)),
        source(map.source_of(arrival)),
        slot_index(arrival - map.first_arrival[source]),
        slot(receive.mailbox(source) + offset_of_slot(slot_index)) {}

  __device__ const Ticket& ticket() const {
    return *reinterpret_cast<const Ticket*>(slot + kTicketOffset);
  }

  __device__ int token() const { return clamp(ticket().token, 0, kMaxTokens - 1); }

  // False if the sender has put the row in place, or has kept it for several ranks to read.
  __device__ bool is_in_inbox(const RowMap& map) const {
    return !kDirect && !map.keeps_rows[source];
  }

  // The slot that holds the row and its scales.
  __device__ const char* contents(const Receive& receive, const RowMap& map,
                                  const Arrived& arrived) const {
    if (kDirect || !map.keeps_rows[source]) return slot;
    return receive.mailbox_in(arrived[source], source) + offset_of_slot(token());
  }

  // The row for choice k: kNone if it has none here, kDropped if that does not fit.
  __device__ int row(const RowMap& map, const RowLayout& layout, int k, Choice choice) const {
    const int only_row = k == 0 ? arrival : kNone;
    const int row = layout.is_by_rank() ? only_row : map.row_of(source, choice);
    return row < layout.capacity ? row : kDropped;
  }
};

__device__ char* payload_of(const Result& out, int row) {
  return row == kNone ? nullptr : out.x + i64(row) * kPayloadBytes;
}

// Lane k fills the row of the token's choice number k.
__device__ void place(const Result& out, const RowMap& map, const Delivery& token,
                      const char* contents, Copy& copy, int chunk) {
  if constexpr (!kDirect) copy.start(contents, chunk, token.is_in_inbox(map));
  ScaleCopy scales;
  if (kScalesInSlot && chunk == 0) scales.start(contents + kScalesOffset);
  const int k = lane_id();
  const Choice choice = k < kTopK ? token.ticket().choices[k] : Choice{};
  int row = max(token.row(map, out.layout, k, choice), kNone);
  if constexpr (!kDirect) copy.finish(payload_of(out, row), chunk);
  if (kScalesInSlot && chunk == 0) scales.finish(out, row);

  if constexpr (kDirect) {
    const u32 rows = lanes_where(row != kNone);
    if (!without_first(rows)) return;
    const int filled = from_lane(row, first_lane(rows));
    if (k == first_lane(rows)) row = kNone;
    copy.start(payload_of(out, filled), chunk);
    if (!kScalesInSlot && chunk == 0) {
      scales.start(out.scales + i64(filled) * kScaleBytes);
      scales.finish(out, row);
    }
    copy.finish(payload_of(out, row), chunk);
  }
}

// One thread records one of a token's choices, in the result and in the handle.
__device__ void label(const Params& p, const Receive& receive, const RowMap& map,
                      const Delivery& token, int k) {
  const Result& out = p.out;
  const Choice choice = token.ticket().choices[k];
  const int index = token.token();
  const int row = token.row(map, out.layout, k, choice);
  const bool by_rank = out.layout.is_by_rank();

  if (row >= 0) out.source[row] = token.source * kMaxTokens + index;
  if (row >= 0 && !by_rank) out.topk_weights[row] = choice.weight;
  if (by_rank && token.arrival < out.layout.capacity) {
    const int entry = token.arrival * kTopK + k;
    out.topk_idx[entry] = map.row_of(token.source, choice) == kNone ? kNone : choice.local_expert;
    out.topk_weights[entry] = choice.weight;
  }
  Term term{row, {choice.weight}};
  if (replies_per_expert(p) && row != kNone) {
    const int* first_reply = header_of(receive, token.source).first_reply;
    term.reply = u32(first_reply[choice.local_expert]) - first_reply[0] + choice.position;
  }
  p.routing.terms()[token.turn * kTopK + k] = term;
  if (k == 0) p.routing.arrivals()[token.turn] = {token.source, u16(index), u16(token.slot_index)};
}

// One warp records the totals, and adds them to the statistics.
__device__ void summarize(const Params& p, const Receive& receive, const RowMap& map,
                          int local_experts) {
  const int needed = p.out.layout.is_by_rank() ? map.num_arrivals() : map.end_row;
  if (lane_id() == 0) {
    p.routing.summary().rows_needed = needed;
    p.routing.summary().num_arrivals = map.num_arrivals();
  }
  if (p.count_only) return;
  if (lane_id() == 0 && needed > p.out.layout.capacity) {
    p.self.status->rows_needed = max(p.self.status->rows_needed, needed);
  }
  // Tokens by source, then by expert.
  auto* load = reinterpret_cast<u64*>(receive.own_buffer() + kLoadOffset);
  for (int source = lane_id(); source < kRanks; source += kLanes) {
    const int first = map.first_arrival[source];
    Span span{first, map.first_arrival[source + 1] - first};
    atomicAdd(load + source, u64(span.count));
    if (p.out.source_counts) p.out.source_counts[source] = span.count;
    if (replies_per_expert(p) && span.count > 0) {
      span = {header_of(receive, source).first_reply[0], map.rows_from(source)};
    }
    p.routing.spans()[source] = span;
  }
  write_counts(p.out, map, local_experts);
  for (int expert = lane_id(); expert < local_experts; expert += kLanes) {
    atomicAdd(load + kRanks + expert, u64(map.end_of(expert) - map.begin_of(expert)));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch_receive(const __grid_constant__ Params p) {
  __shared__ Arrived arrived;
  __shared__ RowMap map;
  Copy copy;
  prefetch_control(p.self);
  ptx::await_previous_kernel();

  const Receive receive(p.self, p.signature.value());
  receive.await_peers(arrived, kDispatch);
  copy.follow_acquire();
  const int local_experts = experts_on(p.self.rank);
  map.build(p.out.layout, local_experts,
            [&](int source) { return arrived[source] ? &header_of(receive, source) : nullptr; });
  if (grid_warp_id() == grid_warps() / 2) summarize(p, receive, map, local_experts);
  if (p.count_only) return;

  const bool all_in_place = kDirect && !kScalesInSlot && p.out.layout.is_by_rank();
  const i64 chunks = all_in_place ? 0 : i64(map.num_arrivals()) * Copy::kChunks;
#pragma unroll 1
  for (u64 chunk = grid_warp_id(); chunk < chunks; chunk += grid_warps()) {
    const Delivery token(receive, map, chunk / Copy::kChunks);
    const char* contents = token.contents(receive, map, arrived);
    place(p.out, map, token, contents, copy, chunk % Copy::kChunks);
    // A few rows are not worth the time.
    if (token.is_in_inbox(map) && chunks > gridDim.x) {
      discard_chunk<kPayloadBytes, Copy::kChunkBytes, 1>(token.slot, chunk % Copy::kChunks);
    }
  }
#pragma unroll 1
  for (u32 entry = spare_thread_id(); entry < map.num_arrivals() * kTopK; entry += grid_threads()) {
    label(p, receive, map, Delivery(receive, map, entry / kTopK), entry % kTopK);
  }
  label_unused_rows(p.out, map);
  if (p.zero_unused) {
    zero_unused_rows(p.out, map);
  } else {
    zero_padding(p.out, map, local_experts);
  }
  receive.confirm_start();
  if (!kDirect && map.any_keeps_rows()) receive.confirm_reads(arrived, kDispatch);
  copy.precede_exit();
}
