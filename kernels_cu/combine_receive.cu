// Combine, second kernel: waits for every peer, then sums each token's replies in top-k order.
// A warp takes one piece of one token at a time.

#include "exchange.cuh"
#include "routing.cuh"
#include "weighted_sum.cuh"

struct Params {
  Endpoint self;
  char* out;  // [max_tokens, kRowBytes], as are the biases, which may be null.
  const char* bias;
  const char* second_bias;
  const float* weights;  // [max_tokens, kTopK]; read only with a reply per expert.
  Routing routing;
  int max_tokens;
  u32 signature;
};

// What comes back for one of a token's choices. Lane k holds choice number k.
struct Reply {
  int index = kNone;
  int expert = kNone;
  float weight = 1.0f;

  __device__ Reply(const Params& p, int token) {
    if (token >= p.max_tokens || lane_id() >= kTopK) return;
    const int entry = token * kTopK + lane_id();
    index = p.routing.replies()[entry];
    expert = p.routing.experts()[entry];
    if constexpr (kReplyPerExpert) weight = p.weights[entry];
  }

  __device__ const char* row(const Receive& receive, const bool (&arrived)[kRanks]) const {
    if (!in_range(index, kReplies) || !in_range(expert, kExperts)) return nullptr;
    if (!arrived[rank_of(expert)]) return nullptr;
    return receive.mailbox(mailbox_of_reply(index)) + offset_of_reply(index);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    combine_receive(const __grid_constant__ Params p) {
  __shared__ bool arrived[kRanks];
  ptx::await_previous_kernel();

  constexpr int kPieces = WeightedSum::kPerRow;
  const RoutingSummary summary = p.routing.summary();
  const Receive receive(p.self, p.signature + summary.call);
  // Routing is loaded one step ahead: here during the wait, below during the sum.
  Reply reply(p, grid_warp_id() / kPieces);
  receive.await_peers(arrived, kCombine);

  for (int piece = grid_warp_id(); piece < p.max_tokens * kPieces; piece += grid_warps()) {
    const int token = piece / kPieces;
    const char* row = token < summary.num_tokens ? reply.row(receive, arrived) : nullptr;
    const float weight = reply.weight;
    reply = Reply(p, (piece + grid_warps()) / kPieces);

    WeightedSum sum(piece % kPieces);
    sum.add(row, weight);
    const i64 offset = i64(token) * kRowBytes;
    if (p.bias) {
      const char* bias = lane_id() == 0 ? p.bias : lane_id() == 1 ? p.second_bias : nullptr;
      sum.add(bias ? bias + offset : nullptr, 1.0f);
    }
    sum.store(p.out + offset);
  }
}
