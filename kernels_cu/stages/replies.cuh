// Replies are what a combine sends home. A reply to token t takes the slot of token t, on the link
// back. These stages move them; what a reply is, is up to their caller.
#pragma once

#include "protocol/consumer.cuh"
#include "protocol/ends.cuh"
#include "protocol/producer.cuh"
#include "stages/handle.cuh"

// Each rank's number of tokens in the handle's dispatch. Lives in shared memory.
struct TokenCounts {
  int of_rank[kRanks];
  int own;

  // Between the Call's loads and its barrier. There are none after a reset, since a rank that was
  // lost may never have got the tokens that went to it.
  __device__ void load(const Endpoint& self, const Handle& handle, int rows) {
    for (int rank = threadIdx.x; rank < kRanks; rank += kThreads) {
      const int tokens = clamp(handle->tokens_from[rank], 0, kMaxTokens);
      const bool is_stale = handle->summary.resets != self.state->resets;
      of_rank[rank] = is_stale ? 0 : tokens;
      if (rank != self.rank) continue;
      own = of_rank[rank];
      if (blockIdx.x == 0 && is_stale) report_bad_input(self, kStaleHandle, 0);
      if (blockIdx.x == 0 && own > rows) report_bad_input(self, kTooFewRows, own);
    }
  }

  // Before the previous kernel has ended.
  __device__ static void prefetch(const Handle& handle) {
    Block::prefetch(handle.data, 0, sizeof(Summary) + 2 * sizeof(of_rank));
    const Run tokens = Run{0, kDenseTokens}.part_of_block();
    Block::prefetch(handle.arrivals(), tokens.begin * kRanks * sizeof(Arrival),
                    tokens.end * kRanks * sizeof(Arrival));
  }
};

template <class Team>
struct ReplySenderShared {
  Cells<Team, kRanks> cells;
  u32 claimed;
};

// fill(batch) writes the replies. A cell's note is the index of its arrival. A slot holds one unit,
// or if kRowForEachTerm one for each of the arrival's terms.
template <class Team, class Slots, bool kUsesTma, bool kRowForEachTerm, class Fill>
__device__ inline void send_replies(const Call& call, ReplySenderShared<Team>& shared,
                                    const Handle& handle, const TokenCounts& counts, int idle_link,
                                    Fill fill) {
  const Producer<Team, Slots, ExpertEnds, kUsesTma> producer{call,
                                                             {call, counts.of_rank, idle_link}};
  const int longest = largest_of(counts.of_rank, kRanks);
  const bool is_long = Call::is_long(longest);
  const Work work{
      call.step.sent, longest, is_long, shared.cells.kMostTokens, {1, is_long ? 1 : kRanks}, true};
  const auto describe = [&](int token, int home) {
    const int index = handle.find(home, token);
    if (index == kNone) return Cell{};
    // Arrivals lie roughly in the order of their tokens, so a later job will want these.
    constexpr int kAhead = 512;
    if (is_long && index + kAhead < handle.most_arrivals)
      ptx::prefetch(&handle.arrivals()[index + kAhead]);
    const Arrival& arrival = handle.arrivals()[index];
    const short rows = kRowForEachTerm ? clamp(arrival.rows, 0, Slots::kMostUnits) : 1;
    return Cell{nullptr, short(clamp(arrival.tag, 0, kTopK)), rows, index};
  };
  for_each_job<Team>(
      call, work, dealing_of_senders(call, work, kCountsWaves), &call.work().sending,
      shared.claimed, [&] { producer.announce(shared.cells.all, [](int, char*) {}); },
      [&](const Job& job) {
        const Batch<Team> batch{job.tokens, job.share_of(kRanks), shared.cells.all};
        producer.open(batch, describe);
        fill(batch);
        producer.publish(batch);
      });
}

template <class Team>
struct ReplyReceiverShared {
  Cells<Team, HomeEnds::kMost> cells;
  u32 claimed;
  bool has_come[HomeEnds::kMost];
};

// drain(batch, job) reads the replies to the first `rows` tokens. For `amend` see Consumer::open.
template <class Team, class Slots, class Amend, class Drain>
__device__ inline void receive_replies(const Call& call, ReplyReceiverShared<Team>& shared,
                                       const HomeEnds& ends, int rows, int most_shares, Amend amend,
                                       Drain drain) {
  const Consumer<Team, Slots, HomeEnds, false> consumer{call, ends, shared.has_come};
  consumer.await_headers(true);
  const bool is_long = Call::is_long(ends.tokens);
  const Work work{call.step.received,       max(ends.tokens, rows),         is_long,
                  shared.cells.kMostTokens, {1, is_long ? 1 : most_shares}, false};
  for_each_job<Team>(
      call, work, dealing_of_receivers(work), &call.work().receiving, shared.claimed, [] {},
      [&](const Job& job) {
        Batch<Team> batch{job.tokens, {0, ends.size()}, shared.cells.all};
        consumer.open(batch, amend);
        // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
        if (job.is_last) ptx::admit_next_kernel();
        drain(Batch<Team>{{batch.tokens.begin, clamp(rows, batch.tokens.begin, batch.tokens.end)},
                          batch.links,
                          batch.cells},
              job);
        consumer.release(batch, is_long);
      });
}
