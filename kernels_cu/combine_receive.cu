// Combine's receive: waits for every peer, then sums each token's replies in top-k order. They are
// in the mailboxes, or in a direct combine still in the peers' `y`. A warp takes one piece of one
// token at a time.

#include "replies.cuh"
#include "routing.cuh"
#include "weighted_sum.cuh"

struct Params {
  Endpoint self;
  char* out;  // [rows, kRowBytes], as are the biases, which may be null.
  const char* bias;
  const char* second_bias;
  const float* weights;  // [rows, kTopK]; read only with a reply per expert.
  const u64* y_of;       // If direct: [kRanks] addresses of [capacity, kRowBytes].
  int capacity;
  int rows;
  Routing routing;
  u32 signature;
};

// What comes back for one of a token's choices. Lane k holds choice number k.
struct Reply {
  int index = kNone;
  int expert = kNone;
  float weight = 1.0f;

  __device__ Reply(const Params& p, int token) {
    if (token >= p.rows || lane_id() >= kTopK) return;
    const int entry = token * kTopK + lane_id();
    index = p.routing.replies()[entry];
    if constexpr (kReplyPerExpert) {
      expert = p.routing.experts()[entry];
      weight = p.weights[entry];
      index = in_range(expert, kExperts) ? reply_number(p.routing, expert, index) : kNone;
    }
  }

  __device__ const char* row(const Params& p, const Receive& receive,
                             const Arrived& arrived) const {
    if constexpr (kReplyPerExpert) {
      if (!in_range(index, kRepliesInARun) || !arrived[rank_of(expert)]) return nullptr;
      return receive.mailbox(first_mailbox_for(rank_of(expert))) + i64(index) * kRowBytes;
    }
    const Place place{index};
    if (!place.is_valid() || !arrived[place.rank()]) return nullptr;
    const char* mailbox = receive.mailbox(place.rank());
    if constexpr (!kDirect) return mailbox + i64(place.slot()) * kRowBytes;
    const u32 row = *reinterpret_cast<const u32*>(mailbox) + place.slot();
    const char* y = reinterpret_cast<const char*>(p.y_of[place.rank()]);
    return in_range(row, p.capacity) ? y + i64(row) * kRowBytes : nullptr;
  }
};

constexpr int kSpans = ceil_div(WeightedSum::kPerRow, kSpanPieces);

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_receive(const __grid_constant__ Params p) {
  __shared__ Arrived arrived;
  ptx::await_previous_kernel();

  const RoutingSummary summary = p.routing.summary();
  const Receive receive(p.self, p.signature + summary.call);
  // Routing is loaded one step ahead: here during the wait, below during the sum.
  Reply reply(p, u32(grid_warp_id()) / kSpans);
  const int num_tokens = summary.tokens_coming_home(p.self);
  receive.await_peers(arrived, kCombine);

#pragma unroll 1
  for (u32 span = grid_warp_id(); span < p.rows * kSpans; span += grid_warps()) {
    const int token = span / kSpans;
    const char* row = token < num_tokens ? reply.row(p, receive, arrived) : nullptr;
    const float weight = reply.weight;
    reply = Reply(p, (span + grid_warps()) / kSpans);

    const i64 offset = i64(token) * kRowBytes;
    const int first = span % kSpans * kSpanPieces;
#pragma unroll 1
    for (int piece = first; piece < min(first + kSpanPieces, WeightedSum::kPerRow); ++piece) {
      WeightedSum sum(piece);
      sum.add(row, weight);
      if (p.bias) sum.add_row(p.bias + offset);
      if (p.second_bias) sum.add_row(p.second_bias + offset);
      sum.store(p.out + offset);
    }
  }
  if constexpr (kDirect) receive.confirm_reads(arrived, kCombine);
}
