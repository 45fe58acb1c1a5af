// Combine's send for rows that go home as they are: the rank layout's one row for each arrival, or
// in an exact reduction one for each expert. It never waits. A warp takes one chunk at a time.

#include "combine/dealer.cuh"
#include "combine/replies.cuh"
#include "common/row_copy.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  const char* y;  // [capacity, kRowBytes]
  Routing routing;
  int capacity;
  int leaves_own_rows;  // For the receive to read where they are.
  u32 signature;
};

using Copy = RowCopy<kRowBytes>;

// Lane k holds the arrival's term number k.
__device__ void send_chunk(const Params& p, const Send& send, Copy& copy, int index, int chunk) {
  const int k = lane_id();
  const Arrival arrival = p.routing.arrivals()[index];
  const Term term = k < kTopK ? p.routing.terms()[index * kTopK + k] : Term{kNone, {}};
  const int row = term.row;
  if (!arrival.is_valid() || (p.leaves_own_rows && arrival.source == p.self.rank)) return;
  char* reply = nullptr;
  if (row != kNone) {
    reply = kReplyPerExpert ? reply_of_expert(send, p.routing, arrival.source, term.reply)
                            : reply_of_rank(send, arrival);
  }

  for (u32 lanes = lanes_where(row != kNone); lanes; lanes = without_first(lanes)) {
    const int lane = first_lane(lanes);
    const int from = from_lane(row, lane);
    if (in_range(from, p.capacity)) {
      copy.start(p.y + i64(from) * kRowBytes, chunk);
      copy.finish(k == lane ? reply : nullptr, chunk);
    } else if (char* to = from_lane(reply, lane); to && chunk == 0) {
      store_zeros<kRowBytes>(to);  // For a row that dispatch dropped.
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_copy(const __grid_constant__ Params p) {
  Copy copy;
  p.routing.prefetch_for_send(p.self);
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const RoutingSummary summary = p.routing.summary();
  const Send send(p.self, p.signature + summary.call);
  const u64 chunks = u64(summary.arrivals()) * Copy::kChunks;
#pragma unroll 1
  for (Dealer<1> dealt; dealt.job < chunks; dealt.advance(p.self)) {
    send_chunk(p, send, copy, dealt.job / Copy::kChunks, dealt.job % Copy::kChunks);
  }
  consign_replies(send, p.routing, kReplyPerExpert);
  copy.precede_release();
  send.publish();
}
