// Dispatch's send: writes each token once to every rank that holds one of its experts. A block
// takes a run of tokens, or a share of one; a warp takes one chunk of one token at a time. Only a
// direct send waits: for the announcements, from which it knows each token's final row. With a
// network, a long send runs in waves, so that one is on the wire while the next is packed.

#include "common/row_copy.cuh"
#include "dispatch/headers.cuh"
#include "dispatch/quantize.cuh"
#include "dispatch/tickets.cuh"
#include "exchange/cache.cuh"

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
  Signature signature;
};

using Copy = Select<kQuantize, QuantizingCopy, RowCopy<kPayloadBytes>>::Type;
constexpr bool kHasGivenScales = !kQuantize && kScaleBytes > 0;

// The ticket is written while a copy is under way. A cast keeps its warp busy, so there the ticket
// is a part of its own.
constexpr int kTicketPart = kQuantize ? Copy::kChunks : 0;
constexpr int kParts = Copy::kChunks + kQuantize;

// A block's work. With few tokens several blocks share each run, since one SM's stores are slow.
struct Share {
  Run run;
  u32 blocks = 1;  // That have this run.

  __device__ Share(const Params& p, int wave) {
    const Run tokens = p.ids.all().part(wave, kWaveTokens);
    if (!p.counted.counts) blocks = clamp(gridDim.x / max(tokens.end, 1), 1, kMostBlocksAToken);
    run = tokens.part(blockIdx.x / blocks, ceil_div(tokens.end - tokens.begin, gridDim.x / blocks));
  }
};

// A warp's way through the parts of a run's tokens. The loads of a part start as soon as the warp
// is done with the one before, so that they are under way while its route is worked out.
template <class Copy>  // A template, for its `if constexpr`.
struct Parts {
  __device__ explicit Parts(const Share& share)
      : run(share.run),
        number_(warp_id() * share.blocks + blockIdx.x % share.blocks),
        step_(kWarps * share.blocks) {}

  __device__ void start(const Params& p) {
    token_ = run.begin + number_ / kParts;
    part_ = number_ % kParts;
    if (token_ >= run.end) return;
    if (part_ < Copy::kChunks) copy.start(p.x + i64(token_) * kInputBytes, part_);
    if (part_ != kTicketPart) return;
    weight_ = p.weights && lane_id() < kTopK ? p.weights[token_ * kTopK + lane_id()] : 1.0f;
    if (kHasGivenScales) scales_.load(given_scales(p), 0);
  }

  __device__ void send_window(const Params& p, const Send& send, const Tally& tally, Run window) {
#pragma unroll 1
    while (token_ < window.end) {
      Route route(send, p.targets, tally, token_ - window.begin);
      if (!kDirect && p.keep_rows) route.keep_row(send, token_);
      finish(p, send, route);
      number_ += step_;
      start(p);
    }
  }

  const Run run;
  Copy copy;

 private:
  __device__ void finish(const Params& p, const Send& send, const Route& route) {
    if (part_ == kTicketPart) {
      send_tickets(send, route, token_, weight_);
      record_choices(p.routing, route, token_, weight_, p.reply_per_expert);
      for (int index = 0; kHasGivenScales && index < scales_.kPerRow; ++index) {
        if (index > 0) scales_.load(given_scales(p), index);
        for_each_address<kTopK>(route.scales, [&](char* to) { scales_.store(to, index); });
      }
    }
    if constexpr (kQuantize) {
      if (part_ < Copy::kChunks) copy.finish(route.payload, route.scales, part_);
    } else {
      copy.finish(route.payload, part_);
    }
  }

  __device__ const char* given_scales(const Params& p) const {
    return p.scales + i64(token_) * kScaleBytes;
  }

  u32 number_, step_;
  int token_, part_;
  float weight_;
  Piece<kHasGivenScales ? kScaleBytes : 1, 1> scales_;
};

__device__ void summarize(const Params& p, const Send& send, const Tally& tally) {
  send_headers(send, tally, p.keep_rows);
  if (kExact && p.reply_per_expert) number_replies(send, tally, p.routing);
  if (threadIdx.x != kThreads - 1) return;
  const int asked = p.ids.asked_count();
  const int count = p.ids.count();
  if (asked != count) report_bad_input(p.self, kBadTokenCount, asked);
  RoutingSummary& summary = p.routing.summary();
  summary.num_tokens = count;
  summary.call = send.call;
  summary.resets = p.self.state->resets;
  summary.origin = p.signature.dispatch ? *p.signature.dispatch : summary.origin_in(send.call);
  summary.rows_of_x = p.ids.rows;
}

__device__ void prefetch_tokens(const Params& p, Run run) {
  const auto prefetch_rows = [&](const void* rows, i64 row_bytes) {
    prefetch(rows, run.begin * row_bytes, run.end * row_bytes);
  };
  prefetch_rows(p.ids.data, p.ids.row_bytes());
  prefetch_rows(p.weights, kTopK * sizeof(float));
  prefetch_rows(p.scales, kScaleBytes);
  // A bulk copy asks for the whole row at once by itself.
  if constexpr (kQuantize) prefetch_rows(p.x, kInputBytes);
}

__device__ void await_announcements(const Params& p, Arrived& arrived) {
  const Receive announced(p.self, p.signature.value());
  announced.await_peers(arrived, kDispatch);
  find_first_rows(announced, p.targets.layout);
}

// Few enough registers that a block can get ready beside one of the kernel before.
extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    dispatch_send(const __grid_constant__ Params p) {
  __shared__ Tally tally;
  __shared__ Arrived arrived;
  tally.clear();
  prefetch_control(p.self);

  // Only a count on the device keeps a block from knowing its tokens early.
  if (p.ids.live_count) ptx::await_previous_kernel();
  const int wave = kHasNetwork ? p.wave : 0;
  const bool is_last_wave = !kHasNetwork || (wave + 1) * gridDim.x == p.counted.runs;
  Parts<Copy> parts{Share(p, wave)};
  const Run run = parts.run;
  prefetch_tokens(p, run);
  ptx::await_previous_kernel();
  if constexpr (!kDirect) ptx::admit_next_kernel();

  parts.start(p);
  if (p.counted.counts) tally.skip(p.counted, wave * gridDim.x + blockIdx.x);
  if constexpr (kDirect) await_announcements(p, arrived);
  const Send send(p.self, p.signature.value());

  const auto send_window = [&](Run window) { parts.send_window(p, send, tally, window); };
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
  parts.copy.precede_release();
  if (is_last_wave) send.publish<kDirect>();
}
