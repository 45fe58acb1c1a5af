// Combine, first kernel: sends the experts' outputs to the tokens' home ranks. It never waits.
// A warp takes one piece of one arrival at a time.

#include "exchange.cuh"
#include "routing.cuh"
#include "weighted_sum.cuh"

struct Params {
  Endpoint self;
  const char* y;  // [capacity, kRowBytes]
  Routing routing;
  int capacity;
  u32 signature;
};

// Null if the source is lost.
__device__ char* reply_row(const Send& send, int source, int reply) {
  if (!in_range(source, kRanks) || !in_range(reply, kReplies)) return nullptr;
  char* mailbox = send.mailbox_at(source, mailbox_of_reply(reply));
  return mailbox ? mailbox + offset_of_reply(reply) : nullptr;
}

// The home rank applies the weights. A row that dispatch dropped goes back as zeros.
__device__ void send_each_row(const char* row, char* reply, int index) {
  for (u32 lanes = lanes_where(reply != nullptr); lanes; lanes = without_first(lanes)) {
    const char* from = from_lane(row, first_lane(lanes));
    WeightedSum::RowPiece piece{};
    if (from) piece.load(from, index);
    piece.store(from_lane(reply, first_lane(lanes)), index);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    combine_send(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const RoutingSummary summary = p.routing.summary();
  // With the dispatch's number in the signature, ranks that pass different handles find out.
  const Send send(p.self, p.signature + summary.call);
  constexpr int kPieces = WeightedSum::kPerRow;
  const i64 pieces = i64(clamp(summary.num_arrivals, 0, kRanks * kMaxTokens)) * kPieces;
  const int k = lane_id();

  for (i64 piece = grid_warp_id(); piece < pieces; piece += grid_warps()) {
    const int token = piece / kPieces;
    const int index = piece % kPieces;
    const Arrival arrival = p.routing.arrivals()[token];
    const Term term = k < kTopK ? p.routing.terms()[token * kTopK + k] : Term{kNone, 0.0f};
    const char* row = in_range(term.row, p.capacity) ? p.y + i64(term.row) * kRowBytes : nullptr;

    if constexpr (kReplyPerExpert) {
      const int reply = term.row == kNone ? kNone : int(u32(arrival.reply) + k);
      send_each_row(row, reply_row(send, arrival.source, reply), index);
    } else {
      WeightedSum sum(index);
      char* reply = reply_row(send, arrival.source, arrival.reply);
      sum.add(row, term.weight);
      if (reply) sum.store(reply);
    }
  }
  send.publish();
}
