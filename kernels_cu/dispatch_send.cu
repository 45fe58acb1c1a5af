// Dispatch, first kernel: writes each token once to every rank that holds one of its experts.
// It never waits. A block takes a run of tokens; a warp takes one part of one token at a time.

#include "exchange.cuh"
#include "message.cuh"
#include "piece.cuh"
#include "quantize.cuh"
#include "routing.cuh"
#include "tally.cuh"

struct Params {
  Endpoint self;
  const char* x;          // [max_tokens, kInputBytes]
  const char* scales;     // [max_tokens, kScaleBytes], unless the cast makes them
  Ids ids;                // [max_tokens, kTopK]
  const float* weights;   // [max_tokens, kTopK], or null for ones
  const int* num_tokens;  // Null for max_tokens
  Routing routing;
  int max_tokens;
  int reply_per_expert;
  u32 signature;
};

using Payload = Piece<kPayloadBytes, kCopyUnits>;

// A token's parts: the pieces of its payload, then its ticket and any given scales.
constexpr int kPieces = kQuantize ? QuantizedPiece::kPerRow : Payload::kPerRow;
constexpr int kParts = kPieces + 1;

// Where a token goes. Lane k holds the token's choice number k.
struct Route {
  int token;
  int expert = kNone;
  int rank = kNone;
  int slot_index = 0;
  int position = 0;
  bool leads = false;    // This is the token's first choice on that rank.
  char* slot = nullptr;  // In the peer's memory.

  __device__ Route(const Send& send, const Tally& tally, int token) : token(token) {
    const int in_window = token % Tally::kWindow;
    if (lane_id() < kTopK) expert = tally.experts[in_window * kTopK + lane_id()];
    if (expert != kNone) {
      rank = rank_of(expert);
      slot_index = tally.position(bin_of_rank(rank), in_window);
      position = tally.position(expert, in_window);
      char* mailbox = send.mailbox_at(rank, send.self.rank);
      if (mailbox) slot = mailbox + offset_of_slot(slot_index);
    }
    leads = first_lane(lanes_sharing(rank)) == lane_id() && rank != kNone;
  }

  __device__ char* slot_once_per_rank() const { return leads ? slot : nullptr; }
};

template <class AnyPiece>
__device__ void send_piece(const char* row, int index, const Route& route, int offset = 0) {
  AnyPiece piece;
  piece.load(row, index);
  for_each_address(route.slot_once_per_rank(),
                   [&](char* slot) { piece.store(slot + offset, index); });
}

__device__ void send_ticket(const Params& p, const Route& route) {
  const int k = lane_id();
  const int entry = route.token * kTopK + k;
  const float weight = p.weights && k < kTopK ? p.weights[entry] : 1.0f;

  // An expert that is named twice gets the sum of the weights, at its first mention.
  const u32 mentions = lanes_sharing(route.expert);
  const int first_mention = first_lane(mentions);
  float summed = weight;
  for (u32 repeats = lanes_where(route.expert != kNone && first_mention != k); repeats;
       repeats = without_first(repeats)) {
    const float repeated = from_lane(weight, first_lane(repeats));
    if (mentions >> first_lane(repeats) & 1) summed += repeated;
  }

  for_each_address(route.slot_once_per_rank(), [&](char* slot) {
    Ticket& ticket = *reinterpret_cast<Ticket*>(slot + kTicketOffset);
    Choice choice{kNone, 0, 0.0f};
    if (slot == route.slot && first_mention == k) {
      choice = {short(route.expert - first_expert_of(route.rank)), u16(route.position), summed};
    }
    if (k < kTopK) ticket.choices[k] = choice;
    if (k == 0) ticket.token = route.token;
  });

  if (k >= kTopK) return;
  int reply = route.leads ? reply_of_rank(route.rank, route.slot_index) : kNone;
  if (p.reply_per_expert && route.expert != kNone) {
    reply = reply_of_choice(route.token, first_mention);
  }
  p.routing.experts()[entry] = route.expert;
  p.routing.weights()[entry] = weight;
  p.routing.replies()[entry] = reply;
}

__device__ void send_part(const Params& p, const Route& route, int part) {
  const char* row = p.x + i64(route.token) * kInputBytes;
  if (part == kPieces) {
    send_ticket(p, route);
    if constexpr (!kQuantize && kScaleBytes > 0) {
      using Scales = Piece<kScaleBytes, 1>;
      for (int index = 0; index < Scales::kPerRow; ++index) {
        send_piece<Scales>(p.scales + i64(route.token) * kScaleBytes, index, route, kScalesOffset);
      }
    }
  } else if constexpr (kQuantize) {
    send_piece<QuantizedPiece>(row, part, route);
  } else {
    send_piece<Payload>(row, part, route);
  }
}

__device__ void send_headers(const Send& send, const Tally& tally) {
  // From the far end of the block, where warps have the least to do.
  for (int bin = kThreads - 1 - threadIdx.x; bin < kBins; bin += kThreads) {
    const int rank = bin < kExperts ? rank_of(bin) : bin - kExperts;
    auto* header = reinterpret_cast<Header*>(send.mailbox_at(rank, send.self.rank));
    if (!header) continue;
    if (bin < kExperts) {
      header->tokens_per_expert[bin - first_expert_of(rank)] = tally.total(bin);
    } else {
      header->num_slots = tally.total(bin);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dispatch_send(const __grid_constant__ Params p) {
  __shared__ Tally tally;
  tally.clear();
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const Send send(p.self, p.signature);
  const int asked = p.num_tokens ? *p.num_tokens : p.max_tokens;
  const int num_tokens = clamp(asked, 0, p.max_tokens);
  const int begin = num_tokens * blockIdx.x / gridDim.x;
  const int end = num_tokens * (blockIdx.x + 1) / gridDim.x;
  // The last block's run ends with the last token, so it sees every id and knows the totals.
  const bool is_last = blockIdx.x == gridDim.x - 1;

  // The first rows travel to the cache while their routes are worked out.
  const int ahead = threadIdx.x * kCacheLineBytes;
  if (ahead < i64(end - begin) * kInputBytes) ptx::prefetch(p.x + i64(begin) * kInputBytes + ahead);

  for (int window = 0; window < end && begin < end; window += Tally::kWindow) {
    if (window > 0) tally.slide();
    tally.mark(p.ids, window, num_tokens, [&](i64 id) {
      if (is_last) report_bad_input(p.self, kBadExpert, id);
    });
    const int first = max(begin, window);
    const int parts = (min(end, window + Tally::kWindow) - first) * kParts;
    for (int part = warp_id(); part < parts; part += kWarps) {
      send_part(p, Route(send, tally, first + part / kParts), part % kParts);
    }
  }

  if (is_last) {
    send_headers(send, tally);
    if (threadIdx.x == 0) {
      if (asked != num_tokens) report_bad_input(p.self, kBadTokenCount, asked);
      p.routing.summary().num_tokens = num_tokens;
      p.routing.summary().call = send.call;
    }
  }
  send.publish();
}
