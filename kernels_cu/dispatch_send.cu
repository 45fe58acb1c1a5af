// Dispatch's send: writes each token once to every rank that holds one of its experts. A block
// takes a run of tokens; a warp takes one chunk of one token at a time. Only a direct send waits:
// for the announcements, from which it knows each token's final row. With a network, a long send
// runs in waves, so that one is on the wire while the next is packed.

#include "headers.cuh"
#include "quantize.cuh"
#include "route.cuh"
#include "routing.cuh"
#include "row_copy.cuh"

struct Params {
  Endpoint self;
  const char* x;         // [rows, kInputBytes]
  const char* scales;    // [rows, kScaleBytes], unless the cast makes them
  const float* weights;  // [rows, kTopK], or null for ones
  Ids ids;
  RunCounts counted;
  Targets targets;
  Routing routing;
  int wave;
  int keep_rows;  // See message.cuh.
  int reply_per_expert;
  u32 signature;
};

using Copy = Select<kQuantize, QuantizingCopy, RowCopy<kPayloadBytes>>::Type;
constexpr bool kHasGivenScales = !kQuantize && kScaleBytes > 0;

// The ticket is written while a copy is under way. A cast keeps its warp busy, so there the ticket
// is a part of its own.
constexpr int kTicketPart = kQuantize ? Copy::kChunks : 0;
constexpr int kParts = Copy::kChunks + kQuantize;

__device__ void send_ticket(const Params& p, int token, float weight, const Route& route) {
  const int k = lane_id();

  // An expert that is named twice gets the sum of the weights, at its first mention.
  const u32 mentions = lanes_sharing(route.expert);
  const int first_mention = first_lane(mentions);
  float summed = weight;
  for (u32 repeats = lanes_where(route.expert != kNone && first_mention != k); repeats;
       repeats = without_first(repeats)) {
    const float repeated = from_lane(weight, first_lane(repeats));
    if (mentions >> first_lane(repeats) & 1) summed += repeated;
  }

  const Choice own{short(route.expert - first_expert_of(route.rank)), u16(route.position), summed};
  write_tickets(route.slot, route.leads, first_mention == k ? own : Choice{}, token);
  if constexpr (kForward) {
    const bool leads_parcel = route.leads && is_forwarded(p.self.rank, route.rank);
    for_each_address(leads_parcel ? route.slot : nullptr, [&](char* slot) {
      auto& ticket = *reinterpret_cast<ForwardedTicket*>(slot + kTicketOffset);
      const Place place = slot == route.slot ? Place::of(route.rank, route.slot_index) : Place{};
      if (k < kTopK) ticket.places[k] = place;
    });
  }

  const int reply = kExact && p.reply_per_expert ? route.position : route.reply().number;
  if (k >= kTopK) return;
  const int entry = token * kTopK + k;
  p.routing.experts()[entry] = route.expert;
  p.routing.weights()[entry] = weight;
  p.routing.replies()[entry] = reply;
}

template <class Copy>
__device__ void send_part(const Params& p, const Send& send, const Tally& tally, Copy& copy,
                          int token, int in_window, int part) {
  // All loads start before the route is worked out.
  if (part < Copy::kChunks) copy.start(p.x + i64(token) * kInputBytes, part);
  Piece<kHasGivenScales ? kScaleBytes : 1, 1> scales;
  const char* given_scales = p.scales + (kHasGivenScales ? i64(token) * kScaleBytes : 0);
  float weight = 1.0f;
  if (part == kTicketPart) {
    if (p.weights && lane_id() < kTopK) weight = p.weights[token * kTopK + lane_id()];
    if (kHasGivenScales) scales.load(given_scales, 0);
  }

  Route route(send, p.targets, tally, in_window);
  if (!kDirect && p.keep_rows) route.keep_row(send, token);
  if (part == kTicketPart) {
    send_ticket(p, token, weight, route);
    for (int index = 0; kHasGivenScales && index < scales.kPerRow; ++index) {
      if (index > 0) scales.load(given_scales, index);
      for_each_address(route.scales, [&](char* to) { scales.store(to, index); });
    }
  }
  if constexpr (kQuantize) {
    if (part < Copy::kChunks) copy.finish(route.payload, route.scales, part);
  } else {
    copy.finish(route.payload, part);
  }
}

__device__ void summarize(const Params& p, const Send& send, const Tally& tally) {
  send_headers(send, tally, p.keep_rows);
  if (kExact && p.reply_per_expert) number_replies(send, tally, p.routing);
  if (threadIdx.x != kThreads - 1) return;
  const int asked = p.ids.asked_count();
  const int count = p.ids.count();
  if (asked != count) report_bad_input(p.self, kBadTokenCount, asked);
  p.routing.summary().num_tokens = count;
  p.routing.summary().call = send.call;
  p.routing.summary().resets = p.self.state->resets;
}

// The start of the run's rows travels to the cache while their routes are worked out.
__device__ void prefetch_rows(const void* rows, int row_bytes, Run run) {
  const int ahead = threadIdx.x * kCacheLineBytes;
  if (rows && ahead < i64(run.end - run.begin) * row_bytes) {
    ptx::prefetch(static_cast<const char*>(rows) + i64(run.begin) * row_bytes + ahead);
  }
}

// Returns the signature for the rows' own exchange.
__device__ u32 await_announcements(const Params& p, Arrived& arrived) {
  const Receive announced(p.self, p.signature);
  announced.await_peers(arrived, kDispatch);
  find_first_rows(announced, p.targets.layout);
  // With counts missing, rows land in the wrong places, and no peer may take them for good.
  bool is_whole = true;
  for (int peer = 0; peer < kRanks; ++peer) is_whole &= arrived[peer] != nullptr;
  return is_whole ? p.signature : p.signature ^ kCutOff;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch_send(const __grid_constant__ Params p) {
  __shared__ Tally tally;
  __shared__ Arrived arrived;
  Copy copy;
  tally.clear();
  ptx::await_previous_kernel();
  if constexpr (!kDirect) ptx::admit_next_kernel();

  const int wave = kHasNetwork ? p.wave : 0;
  const bool is_last_wave = !kHasNetwork || (wave + 1) * gridDim.x == p.counted.runs;
  const Run run = p.ids.all().part(wave, kWaveTokens).part_of_block();
  prefetch_rows(p.x, kInputBytes, run);
  prefetch_rows(p.weights, kTopK * sizeof(float), run);
  prefetch_rows(p.scales, kScaleBytes, run);
  if (p.counted.counts) tally.skip(p.counted, wave * gridDim.x + blockIdx.x);
  const Send send(p.self, kDirect ? await_announcements(p, arrived) : p.signature);

  const auto send_window = [&](Run window) {
    const int first = max(run.begin, window.begin);
#pragma unroll 1
    for (int part = warp_id(); part < (window.end - first) * kParts; part += kWarps) {
      const int token = first + u32(part) / kParts;
      send_part(p, send, tally, copy, token, token - window.begin, u32(part) % kParts);
    }
  };
  const auto reject = [&](int token, i64 id) {
    if (token >= run.begin) report_bad_input(p.self, kBadExpert, id);
  };
  tally.sweep(p.ids, {p.counted.counts ? run.begin : 0, run.end}, send_window, reject);

  // The last block has counted every token so far.
  if (blockIdx.x == gridDim.x - 1) {
    if constexpr (kHasNetwork) consign_messages(send, tally);
    if (wave == 0) {
      if (!is_last_wave) tally.skip_to_end(p.counted);
      summarize(p, send, tally);
    }
  }
  copy.precede_release();
  if (is_last_wave) send.publish();
}
