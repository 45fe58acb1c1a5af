// combine_weights: a reply is a number for each of a token's choices.

#include "protocol/epochs.cuh"
#include "stages/replies.cuh"

struct Params {
  Endpoint self;
  Step step;
  Signature signature;
  const float* values;  // [capacity, columns] in the rank layout, else [capacity].
  int capacity;
  int by_rank;
  float* out;  // [rows, columns]
  int rows;
  Columns columns;
  int sums_ranks;  // A choice gets the sum of all ranks' numbers, and not only its expert's rank's.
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
      const i64 entry = p.by_rank ? i64(row) * p.columns.count() + k : row;
      const bool is_given = in_range(row, p.capacity) && p.columns.have(k);
      reinterpret_cast<float*>(cell.slot)[k] = is_given ? p.values[entry] : 0.0f;
    });
  }
};

// The whole warp calls these two, and lane k gets the number for the token's choice number k.
template <class Team>
__device__ float number_of_expert(const Params& p, const IncomingReplies<Team>& batch, int token) {
  const int expert = lane_id() < kTopK ? p.handle.experts[token * kTopK + lane_id()] : kNone;
  // Weights that name one expert were summed, so they share a gradient: the first mention's.
  const int first_mention = first_lane(lanes_sharing(expert));
  const char* slot = in_range(expert, kExperts) ? batch.at(token, rank_of(expert)).slot : nullptr;
  return slot ? reinterpret_cast<const float*>(slot)[first_mention] : 0.0f;
}

template <class Team>
__device__ float sum_of_ranks(const IncomingReplies<Team>& batch, int token) {
  float sum = 0.0f;
  for (int rank = 0; rank < kRanks && lane_id() < kTopK; ++rank) {
    if (const char* slot = batch.at(token, rank).slot)
      sum += reinterpret_cast<const float*>(slot)[lane_id()];
  }
  return sum;
}

template <class Team>
__device__ void take_numbers(const Params& p, const IncomingReplies<Team>& batch) {
  const int k = lane_id();
  for (int token = batch.tokens.begin + Team::warp(); token < batch.tokens.end;
       token += Team::kWarps) {
    const float number =
        p.sums_ranks ? sum_of_ranks<Team>(batch, token) : number_of_expert<Team>(p, batch, token);
    if (k < p.columns.count()) p.out[token * p.columns.count() + k] = number;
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
  begin_epoch_if_new(call, Block{}, warp);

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
