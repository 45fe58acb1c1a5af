// A combine, or the part of one that its Step names. The senders make each arrival's reply from
// rows of `y` (sum_rows.cuh or reply_rows.cuh) and write it home. The receivers add up the replies
// to this rank's tokens (reduce.cuh). Relays, if any, first add up those of a node
// (relay_replies.cuh).

#include "protocol/epochs.cuh"
#include "stages/relay_replies.cuh"
#include "stages/sum_rows.cuh"

// Which half of a split call a launch is: start_combine's or wait()'s. It is not a mailbox's half.
//
// The caller may reuse `y` right after the start, so the start has to send everything. A rank with
// more tokens than the window must then receive in the start too, since its peers need its credits.
// Only the handle, on the GPU, says whether that is so. Where a start must never wait, `y` is
// copied and both of the last two are launched: kStartIfShort at once, and kStartIfLong before the
// wait.
enum Half { kBothHalves = 0, kStart = 1, kWait = 2, kStartIfShort = 3, kStartIfLong = 4 };

struct Params {
  Endpoint self;
  Step step;
  Signature signature;
  ExpertOutputs outputs;
  Sums sums;
  // [rows, hidden], or null. A start that receives keeps its sums here if the caller may still be
  // using `out` or the biases, and the wait finishes them.
  float* early_sums;
  Handle handle;
  int half;  // A Half.
};

using Rows = Select<given::kSumsRows, SumRows<Senders>, CopyRows<Senders>>::Type;
using Send = SendReplies<Senders, ReplySlots, kRowForEachExpert, Rows>;
using Receive = ReceiveReplies<Receivers, ReplySlots>;

struct SenderShared {
  Rows::Shared rows;
  Send::Shared replies;
};

struct Shared {
  SharedIfAny<Senders, SenderShared> send;
  SharedIfAny<Relays, RelayReplies<Relays>::Shared> relay;
  SharedIfAny<Receivers, ReplyReceiverShared<Receivers>> receive;
  SharedIfAny<Announcers, AnnouncerShared<Announcers, ExpertEnds>> announce;
  CallShared call;
  TokenCounts counts;
};

// A rank that reads its own rows straight from `y` sends no replies on its link to itself.
__device__ int idle_link(const Params& p, int own_link) {
  return p.outputs.leaves_own_rows ? own_link : kNone;
}

__device__ float* early_sum_of(const Params& p, int token) {
  return p.early_sums + i64(token) * (kRowBytes / kElementBytes);
}

// A caller may drop or reorder a token's choices after its dispatch. The whole warp calls this, and
// lane k holds what was sent as choice k, and the row that came for it.
__device__ const char* row_for_given_id(const Params& p, int entry, int sent, const char* row) {
  const i64 given = lane_id() < kTopK ? p.sums.routing.ids[entry] : kNone;
  const int wanted = u64(given) < kExperts ? given : kNone;
  if (!lanes_where(wanted != sent)) return row;
  int mention = kNone;
#pragma unroll 1
  for (int k = 0; k < kTopK; ++k) mention = from_lane(sent, k) == wanted ? k : mention;
  if (wanted != kNone && mention == kNone) report_bad_input(p.self, kExpertNotSent, wanted);
  row = from_lane(row, max(mention, 0));
  return wanted == kNone || mention == kNone ? nullptr : row;
}

// In an exact reduction: the row that came for each choice of a token, and its weight. The whole
// warp calls this, and lane k gets that of choice k.
template <class Team>
__device__ Reply reply_of_expert(const Params& p, const IncomingReplies<Team>& batch, int token) {
  const int k = lane_id();
  const int entry = token * kTopK + k;
  const Routing& routing = p.sums.routing;
  const int named = k < kTopK ? p.handle.experts[entry] : kNone;
  const float weight = k < kTopK && p.outputs.is_weighted ? routing.weight(entry) : 1.0f;
  const int expert = in_range(named, kExperts) ? named : kNone;
  const int rank = expert == kNone ? kNone : rank_of(expert);
  // An expert that a token names twice has one row. That counts once, unless each mention has a
  // weight of its own.
  const bool counts_once = kHasRowWeights || !p.outputs.is_weighted;
  const int first_mention = first_lane(lanes_sharing(expert));
  const u32 rows_of_rank = lanes_where(first_mention == k) & lanes_sharing(rank);
  char* slot = batch.at(token, rank).slot;
  const char* row = nullptr;
  if (slot && (first_mention == k || !counts_once))
    row = row_for_choice(slot, rank, first_mention, count_below(rows_of_rank, first_mention));
  if (kPadsChoices && routing.ids.data) row = row_for_given_id(p, entry, expert, row);
  return {row, weight};
}

template <class Team>
__device__ void sum_up(const Params& p, const Call& call, ReceiveReplies<Team, ReplySlots>& receive,
                       int tokens) {
  const int idle = idle_link(p, HomeEnds{call}.link_to(p.self.rank));
  const auto take_own_row = [&](Cell& cell, int token, int link) {
    if (link != idle || token >= tokens) return;
    const int index = p.handle.find(p.self.rank, token);
    if (index == kNone) return;
    const Arrival& arrival = p.handle.arrivals[index];
    // The cell points into `y`. Its 0 rows say so, which keeps `reduce` from discarding the row.
    cell = {const_cast<char*>(p.outputs.row(arrival.terms[0].row)), arrival.tag, 0};
  };
  const auto sum_replies = [&](const IncomingReplies<Team>& batch, const Job& job) {
    reduce<Team, false>(
        batch.tokens, job.share,
        [&](int token) {
          if constexpr (kRowForEachExpert) return reply_of_expert(p, batch, token);
          const Cell cell = batch.by_tag(token);
          return Reply{cell.slot, 1.0f, cell.rows > 0};
        },
        [&](HomeSum& sum, int token) {
          if (p.half != kWait && p.early_sums) return sum.save(early_sum_of(p, token));
          p.sums.finish(sum, token, token < tokens);
        });
  };
  receive.run(tokens, idle, take_own_row, sum_replies);
}

template <class Team>
__device__ void finish_early_sums(const Params& p) {
#pragma unroll 1
  for (i64 piece = Team::spare_warp(); piece < i64(p.sums.rows) * HomeSum::kPerRow;
       piece += Team::grid_warps()) {
    HomeSum sum(piece % HomeSum::kPerRow);
    sum.restore(early_sum_of(p, piece / HomeSum::kPerRow));
    p.sums.finish(sum, piece / HomeSum::kPerRow);
  }
}

// Whether this launch is the one to receive, or relay, for so many tokens: in a split call that is
// the start if they exceed the window, and else the wait.
__device__ bool runs_now(const Params& p, int tokens) {
  return p.half == kBothHalves || Call::is_long(tokens) == (p.half != kWait);
}

__device__ bool sends_now(const Params& p, const TokenCounts& counts) {
  if (kMaxTokens <= kWindow || p.half < kStartIfShort) return true;
  return Call::is_long(counts.longest) == (p.half == kStartIfLong);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int warp = Block::warp();
  if (LastWarp::has_warp(warp)) Call::prefetch(p.self);
  Call call{p.self, p.step, shared.call, kCombine};
  // As in dispatch.cu. The last warp loads the token counts meanwhile.
  const auto begin = [&](auto team, auto start_loads) {
    ptx::await_previous_kernel();
    start_loads();
    if (p.step.only_sends()) ptx::admit_next_kernel();
    call.begin(team, warp, p.signature, [&] {
      if (team.has_last(warp)) shared.counts.load(p.self, p.handle, p.sums.rows);
    });
    begin_epoch_if_new(call, team, warp);
  };
  const auto send = [&](auto& own) {
    Rows rows(own.rows, p.outputs, p.self.rank);
    Send send(call, own.replies, shared.counts, p.handle, p.sums.rows, idle_link(p, p.self.rank),
              rows);
    begin(Senders{}, [&] { send.start(); });
    if (sends_now(p, shared.counts)) send.run();
  };
  const auto announce = [&](auto& own) {
    const auto headers = header_jobs<Announcers>(p.step, p.step.sent, kRanks);
    begin(Announcers{}, [] {});
    if (p.half == kStartIfLong) return;
    announce_replies<ReplySlots>(call, headers, own, shared.counts, idle_link(p, p.self.rank));
  };
  const auto receive = [&](auto& own) {
    Receive receive(call, own, p.sums.rows, HomeSum::kPerRow);
    begin(Receivers{}, [&] { receive.start(); });
    finish_earlier_puts<Receivers>(call);
    if (runs_now(p, shared.counts.own)) {
      sum_up(p, call, receive, shared.counts.own);
    } else if (p.half == kWait && p.early_sums) {
      finish_early_sums<Receivers>(p);
    }
  };
  if (as_team<Senders>(warp, shared.send, p.step.sent, send)) return;
  if (as_team<Announcers>(warp, shared.announce, p.step.sent, announce)) return;
  if (as_team<Receivers>(warp, shared.receive, p.step.received, receive)) return;
  begin(Block{}, [] {});
  as_team<Relays>(warp, shared.relay, p.step.relayed, [&](auto& own) {
    if (runs_now(p, shared.counts.longest)) RelayReplies<Relays>::run(call, own, shared.counts);
  });
}
