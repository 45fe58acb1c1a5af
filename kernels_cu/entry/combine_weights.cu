// combine_weights: a reply is a number for each of a token's choices.

#include "stages/replies.cuh"

struct Params {
  Endpoint self;
  Step step;
  Signature signature;
  const float* values;  // [capacity, kTopK] in the rank layout, else [capacity].
  int capacity;
  int by_rank;
  float* out;  // [rows, kTopK]
  int rows;
  Handle handle;
};

using NumberSlots = Slots<kTopK * sizeof(float)>;

struct SenderShared {
  ReplySenderShared<Senders> replies;
  TermTable<Senders>::Shared terms;
};

struct Shared {
  SharedIfAny<Senders, SenderShared> send;
  SharedIfAny<Receivers, ReplyReceiverShared<Receivers>> receive;
  SharedIfAny<Announcers, AnnouncerShared<Announcers, ExpertEnds>> announce;
  CallShared call;
  TokenCounts counts;
};

struct SendNumbers : TermTable<Senders> {
  static constexpr bool kUsesTma = false;

  const Params& p;

  __device__ void fill(const Replies<Senders>& replies) const {
    replies.for_each_slot<1>([&](const Cell& cell, int, int, int) {
      const int k = lane_id();
      if (k >= kTopK) return;
      // In the rank layout a token's only row is its first term.
      const int row = terms[cell.note][p.by_rank ? 0 : k].row;
      const i64 entry = p.by_rank ? i64(row) * kTopK + k : row;
      reinterpret_cast<float*>(cell.slot)[k] = in_range(row, p.capacity) ? p.values[entry] : 0.0f;
    });
  }
};

template <class Team>
__device__ void take_numbers(const Params& p, const Homecoming<Team>& batch) {
  const int k = lane_id();
  for (int token = batch.tokens.begin + Team::warp(); token < batch.tokens.end;
       token += Team::kWarps) {
    const int expert = k < kTopK ? p.handle->experts[token * kTopK + k] : kNone;
    // Weights that name one expert were summed, so they share a gradient: the first mention's.
    const int first_mention = first_lane(lanes_sharing(expert));
    const char* slot = in_range(expert, kExperts) ? batch.at(token, rank_of(expert)).slot : nullptr;
    if (k < kTopK)
      p.out[token * kTopK + k] = slot ? reinterpret_cast<const float*>(slot)[first_mention] : 0.0f;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_weights(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int warp = Block::warp();
  Call call{p.self, p.step, shared.call, kCombine};
  SendNumbers numbers{{shared.send.own.terms}, p};
  SendReplies<Senders, NumberSlots, false, SendNumbers> send(
      call, shared.send.own.replies, shared.counts, p.handle, p.rows, kNone, numbers);

  ptx::await_previous_kernel();
  call.begin(Block{}, warp, p.signature, [&] {
    if (LastWarp::has_warp(warp)) shared.counts.load(p.self, p.handle, p.rows);
    as_team<Senders>(warp, shared.send, p.step.sent, [&](auto&) { send.start(); });
  });

  as_team<Announcers>(warp, shared.announce, p.step.sent, [&](auto& own) {
    const auto headers = header_jobs<Announcers>(p.step, p.step.sent, kRanks);
    announce_replies<NumberSlots>(call, headers, own, shared.counts, kNone);
  });
  as_team<Senders>(warp, shared.send, p.step.sent, [&](auto&) { send.run(); });
  as_team<Receivers>(warp, shared.receive, p.step.received, [&](auto& own) {
    finish_earlier_puts<Receivers>(call);
    ReceiveReplies<Receivers, NumberSlots>(call, own, p.rows, 1)
        .run(
            shared.counts.own, kNone, [](Cell&, int, int) {},
            [&](const auto& batch, const Job&) { take_numbers(p, batch); });
  });
}
