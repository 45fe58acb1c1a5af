// Combine's receive: waits for every peer, then sums each token's replies in top-k order. They are
// in the mailboxes, or still in a `y`: this rank's own, or in a direct combine every rank's. A warp
// takes one piece of one token at a time.

#include "combine/replies.cuh"
#include "combine/weighted_sum.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  char* out;  // [rows, kRowBytes], as are the biases, which may be null.
  const char* bias;
  const char* second_bias;
  const float* weights;  // [rows, kTopK]; read only with a reply per expert.
  const u64* y_of;       // If direct: [kRanks] addresses of [capacity, kRowBytes].
  const char* own_y;     // Else this rank's alone, if its send left its own tokens' rows there.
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
    if (token < 0 || lane_id() >= kTopK) return;
    const int entry = token * kTopK + lane_id();
    index = p.routing.replies()[entry];
    if constexpr (kReplyPerExpert) {
      expert = p.routing.experts()[entry];
      weight = p.weights[entry];
      index = in_range(expert, kExperts) ? reply_number(p.routing, expert, index) : kNone;
    }
  }

  __device__ const char* row(const Params& p, const Receive& receive, const Arrived& arrived,
                             u32 own_first_row) const {
    if constexpr (kReplyPerExpert) {
      if (!in_range(index, kRepliesInARun) || !arrived[rank_of(expert)]) return nullptr;
      return receive.mailbox(first_mailbox_for(rank_of(expert))) + i64(index) * kRowBytes;
    }
    const Place place{index};
    if (!place.is_valid() || !arrived[place.rank()]) return nullptr;
    const char* mailbox = receive.mailbox(place.rank());
    if (is_in_inbox(p)) return mailbox + i64(place.slot()) * kRowBytes;
    const u32 first_row = kDirect ? *reinterpret_cast<const u32*>(mailbox) : own_first_row;
    const u32 row = first_row + place.slot();
    const char* y = kDirect ? reinterpret_cast<const char*>(p.y_of[place.rank()]) : p.own_y;
    return in_range(row, p.capacity) ? y + i64(row) * kRowBytes : nullptr;
  }

  __device__ bool is_in_inbox(const Params& p) const {
    return !kDirect && !(p.own_y && Place{index}.rank() == p.self.rank);
  }
};

constexpr int kSpans = ceil_div(WeightedSum::kPerRow, kSpanPieces);

// The last token first: its replies came last, so they are the likeliest to be in the cache.
__device__ int token_of(const Params& p, u32 span) { return p.rows - 1 - span / kSpans; }

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_receive(const __grid_constant__ Params p) {
  __shared__ Arrived arrived;
  p.routing.prefetch_for_receive(p.self);
  ptx::await_previous_kernel();

  const RoutingSummary summary = p.routing.summary();
  const Receive receive(p.self, p.signature + summary.call);
  // Routing is loaded one step ahead: here during the wait, below during the sum.
  Reply reply(p, token_of(p, grid_warp_id()));
  const u32 own_first_row = p.own_y ? p.routing.spans()[p.self.rank].first : 0;
  const u32 resets = p.self.state->resets;
  receive.await_peers(arrived, kCombine);
  const int num_tokens = summary.tokens_coming_home(p.self, resets, p.rows);

#pragma unroll 1
  for (u32 span = grid_warp_id(); span < p.rows * kSpans; span += grid_warps()) {
    const int token = token_of(p, span);
    const char* row = token < num_tokens ? reply.row(p, receive, arrived, own_first_row) : nullptr;
    if constexpr (kReplyPerExpert && !kWeighted) {
      // An expert that a token names twice has one row, which a plain sum takes once.
      if (first_lane(lanes_sharing(reply.expert)) != lane_id()) row = nullptr;
    }
    const bool is_in_inbox = reply.is_in_inbox(p);
    const float weight = reply.weight;
    reply = Reply(p, token_of(p, span + grid_warps()));

    const i64 offset = i64(token) * kRowBytes;
    const int first = span % kSpans * kSpanPieces;
#pragma unroll 1
    for (int piece = first; piece < min(first + kSpanPieces, WeightedSum::kPerRow); ++piece) {
      WeightedSum sum(piece);
      sum.add(row, weight);
      if (p.bias) sum.add_row(p.bias + offset);
      if (p.second_bias) sum.add_row(p.second_bias + offset);
      sum.store(p.out + offset);
      if constexpr (!kDirect && kRowBytes % kCacheLineBytes == 0) {
        discard_chunk<kRowBytes, WeightedSum::kPieceBytes, kTopK>(is_in_inbox ? row : nullptr,
                                                                  piece);
      }
    }
  }
  receive.confirm_start();
  if constexpr (kDirect) receive.confirm_reads(arrived, kCombine);
}
