// Dispatch, second kernel: waits for every source, then copies each token from its mailbox slot to
// its rows in the result. A warp takes one part of one token at a time.

#include "exchange.cuh"
#include "result.cuh"
#include "routing.cuh"

struct Params {
  Endpoint self;
  Result out;
  Routing routing;
  int count_only;  // Stop after working out the rows needed.
  int reply_per_expert;
  u32 signature;
};

using Payload = Piece<kPayloadBytes, kCopyUnits>;

// A token's parts: the pieces of its payload, then its scales and labels.
constexpr int kParts = Payload::kPerRow + 1;

// A token in a mailbox. Lane k holds the token's choice number k.
struct Delivery {
  int arrival;
  int source;
  int slot_index;
  const char* slot;
  Choice choice{kNone, 0, 0.0f};

  __device__ Delivery(const Receive& receive, const RowMap& map, int arrival)
      : arrival(arrival),
        source(map.source_of(arrival)),
        slot_index(arrival - map.first_arrival[source]),
        slot(receive.mailbox(source) + offset_of_slot(slot_index)) {
    if (lane_id() < kTopK) choice = ticket().choices[lane_id()];
  }

  __device__ const Ticket& ticket() const {
    return *reinterpret_cast<const Ticket*>(slot + kTicketOffset);
  }

  // The row that this lane fills, or kNone.
  __device__ int row(const RowMap& map, const RowLayout& layout) const {
    const int only_row = lane_id() == 0 ? arrival : kNone;
    const int row = layout.kind == kRankLayout ? only_row : map.row_of(source, choice);
    return row < layout.capacity ? row : kNone;
  }
};

__device__ void place_piece(const Result& out, const RowMap& map, const Delivery& token,
                            int index) {
  Payload piece;
  piece.load(token.slot, index);
  const int row = token.row(map, out.layout);
  for_each_address(row == kNone ? nullptr : out.x + i64(row) * kPayloadBytes,
                   [&](char* to) { piece.store(to, index); });
}

__device__ void place_labels(const Params& p, const RowMap& map, const Delivery& token) {
  const Result& out = p.out;
  const int k = lane_id();
  const int index = clamp(token.ticket().token, 0, kMaxTokens - 1);
  const int row = token.row(map, out.layout);
  const bool by_rank = out.layout.kind == kRankLayout;

  const u32 filling = lanes_where(row != kNone);
  for (int base = 0; base < kScaleWords; base += kLanes) {
    const int word = base + k;
    ScaleWord scale{};
    if (word < kScaleWords) scale = load_scale_word(token.slot + kScalesOffset, word);
    for (u32 lanes = filling; lanes; lanes = without_first(lanes)) {
      const int to = from_lane(row, first_lane(lanes));
      if (word < kScaleWords) scale_word_in(out, to, word) = scale;
    }
  }

  if (k >= kTopK) return;
  if (row != kNone) out.source[row] = token.source * kMaxTokens + index;
  if (row != kNone && !by_rank) out.topk_weights[row] = token.choice.weight;
  const int entry = token.arrival * kTopK + k;
  const bool is_chosen = map.row_of(token.source, token.choice) != kNone;
  if (by_rank && filling) {
    out.topk_idx[entry] = is_chosen ? token.choice.local_expert : kNone;
    out.topk_weights[entry] = token.choice.weight;
  }

  // In the rank layout the caller applies the weights.
  const int term_row = row == kNone && is_chosen ? kDropped : row;
  p.routing.terms()[entry] = {term_row, by_rank ? 1.0f : token.choice.weight};
  if (k != 0) return;
  const int reply =
      p.reply_per_expert ? reply_of_choice(index, 0) : reply_of_rank(p.self.rank, token.slot_index);
  p.routing.arrivals()[token.arrival] = {token.source, reply};
}

__device__ void summarize(const Params& p, const RowMap& map) {
  const int needed = rows_needed(p.out, map);
  p.routing.summary().rows_needed = needed;
  p.routing.summary().num_arrivals = map.num_arrivals();
  if (needed > p.out.layout.capacity && !p.count_only) {
    p.self.status->rows_needed = max(p.self.status->rows_needed, needed);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dispatch_receive(const __grid_constant__ Params p) {
  __shared__ bool arrived[kRanks];
  __shared__ RowMap map;
  ptx::await_previous_kernel();

  const Receive receive(p.self, p.signature);
  receive.await_peers(arrived, kDispatch);
  const int local_experts = experts_on(p.self.rank);
  map.build(p.out.layout, local_experts, [&](int source) {
    return arrived[source] ? reinterpret_cast<const Header*>(receive.mailbox(source)) : nullptr;
  });

  // The last warp of the grid has the least to do.
  if (grid_warp_id() == grid_warps() - 1) {
    if (lane_id() == 0) summarize(p, map);
    if (!p.count_only) write_counts(p.out, map, local_experts);
  }
  if (p.count_only) return;

  for (i64 part = grid_warp_id(); part < i64(map.num_arrivals()) * kParts; part += grid_warps()) {
    const Delivery token(receive, map, part / kParts);
    if (part % kParts < Payload::kPerRow) {
      place_piece(p.out, map, token, part % kParts);
    } else {
      place_labels(p, map, token);
    }
  }
  label_unused_rows(p.out, map);
  zero_padding(p.out, map, local_experts);
}
