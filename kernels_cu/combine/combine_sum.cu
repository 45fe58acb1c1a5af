// Combine's send for a partial reduction: sums each arrival's rows with their weights, and sends
// the one row home. It never waits. A warp takes a span of one arrival's pieces at a time.

#include "combine/dealer.cuh"
#include "combine/replies.cuh"
#include "combine/weighted_sum.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  const char* y;  // [capacity, kRowBytes]
  Routing routing;
  int capacity;
  int is_weighted;
  u32 signature;
};

constexpr int kSpans = ceil_div(WeightedSum::kPerRow, kSpanPieces);
constexpr int kSpanBytes = kSpanPieces * WeightedSum::kPieceBytes;

// An arrival's entries in the handle. Lane k holds term number k.
struct Job {
  Arrival arrival{kNone, 0, 0};
  Term term{kNone, {0.0f}};

  // Reads without knowing whether there is such an arrival, which saves a round trip.
  __device__ Job(const Routing& routing, u64 span) {
    const u64 index = span / kSpans;
    if (index >= kRanks * kMaxTokens) return;
    arrival = routing.arrivals()[index];
    if (lane_id() < kTopK) term = routing.terms()[index * kTopK + lane_id()];
  }
};

__device__ void send_span(const Params& p, const Send& send, const Job& job, int span) {
  if (!job.arrival.is_valid()) return;
  const char* row =
      in_range(job.term.row, p.capacity) ? p.y + i64(job.term.row) * kRowBytes : nullptr;
  // Registers hold only a piece of a few rows, so all the rest is asked for at once.
  const int offset = span * kSpanBytes;
  if (row) ptx::prefetch_bulk(row + offset, min(kSpanBytes, kRowBytes - offset), kEvictsLoads);

  char* reply = reply_of_rank(send, job.arrival);
  const int end = min((span + 1) * kSpanPieces, WeightedSum::kPerRow);
#pragma unroll 1
  for (int piece = span * kSpanPieces; piece < end; ++piece) {
    WeightedSum sum(piece);
    sum.add(row, p.is_weighted ? job.term.weight : 1.0f);
    if (reply) sum.store(reply);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_sum(const __grid_constant__ Params p) {
  p.routing.prefetch_for_send(p.self);
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const RoutingSummary summary = p.routing.summary();
  const Send send(p.self, p.signature + summary.call);
  // Jobs are small, and one counter could not deal them fast enough one by one.
  Dealer<2> dealt;
#pragma unroll 1
  for (Job next(p.routing, dealt.job); dealt.job < u64(summary.arrivals()) * kSpans;) {
    const Job job = next;
    const int span = dealt.job % kSpans;
    dealt.advance(p.self);
    next = Job(p.routing, dealt.job);
    send_span(p, send, job, span);
  }
  consign_replies(send, p.routing, false);
  send.publish();
}
