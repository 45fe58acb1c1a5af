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

  // The whole block calls this, before the Call begins. There are no tokens after a reset, since a
  // rank that was lost may never have got those that went to it.
  __device__ void load(const Endpoint& self, const Handle& handle, int rows) {
    Block::for_each<kRanks>(kRanks, [&](int rank) {
      const int tokens = clamp(handle->tokens_from[rank], 0, kMaxTokens);
      const bool is_stale = handle->summary.resets != self.state->resets;
      of_rank[rank] = is_stale ? 0 : tokens;
      if (rank != self.rank) return;
      own = of_rank[rank];
      if (blockIdx.x == 0 && is_stale) report_bad_input(self, kStaleHandle, 0);
      if (blockIdx.x == 0 && own > rows) report_bad_input(self, kTooFewRows, own);
    });
  }

  // Before the previous kernel has ended.
  __device__ static void prefetch(const Handle& handle) {
    Block::prefetch(handle.data, sizeof(Summary) + 2 * sizeof(of_rank));
    Block::prefetch(handle.arrivals(), kDenseArrivals * sizeof(Arrival));
  }
};

// A reply's header has nothing in it.
template <class Slots, class Team>
__device__ inline void announce_replies(const Call& call, AnnouncerShared<Team, ExpertEnds>& shared,
                                        const TokenCounts& counts, int idle_link) {
  const Producer<Team, Slots, ExpertEnds, false> producer{call, {call, counts.of_rank, idle_link}};
  producer.announce(call.step.sent, &call.work().announcing, shared, [](int, char*) {});
}

// The replies of one job. A cell's note is its own index.
template <class Team>
struct Replies {
  using Outgoing = Batch<Team, kRanks, smaller(Team::kThreads, 2048 / kTopK)>;

  struct Shared {
    typename Outgoing::Cells cells;
    Term terms[Outgoing::kCells][kTopK];
    u32 claimed;
  };

  Outgoing batch;
  const Shared& shared;

  // Lane k gets the term for choice k.
  __device__ Term term_of(const Cell& cell) const {
    return lane_id() < kTopK ? shared.terms[cell.note][lane_id()] : Term{kNone, 0.0f};
  }
};

// fill(replies) writes them. A slot holds one unit, or if kRowForEachTerm one for each term.
template <class Team, class Slots, bool kUsesTma, bool kRowForEachTerm, class Fill>
__device__ inline void send_replies(const Call& call, typename Replies<Team>::Shared& shared,
                                    const Handle& handle, const TokenCounts& counts, int idle_link,
                                    Fill fill) {
  using Outgoing = typename Replies<Team>::Outgoing;
  const Producer<Team, Slots, ExpertEnds, kUsesTma> producer{call,
                                                             {call, counts.of_rank, idle_link}};
  const int longest = largest_of(counts.of_rank);
  const bool is_long = Call::is_long(longest);
  const Work work{call.step.sent, longest, is_long, Outgoing::kMostTokens, is_long ? 1 : kRanks};
  const auto dealing = dealing_of_senders(call, work, kCountsWaves);
  Jobs<Team>(call, work, dealing)
      .for_each(&call.work().sending, shared.claimed, [&](const Job& job) {
        const Outgoing batch{job.tokens, job.share_of(kRanks), shared.cells};
        producer.open(batch, [&](int token, int home) {
          const int index = handle.find(home, token);
          if (index == kNone) return Cell{};
          // Arrivals lie roughly in the order of their tokens, so a later job will want these.
          constexpr int kAhead = 512;
          if (is_long && index + kAhead < handle.most_arrivals)
            ptx::prefetch(&handle.arrivals()[index + kAhead]);
          const Arrival arrival = handle.arrivals()[index];
          const int cell = batch.index_of(token, home);
#pragma unroll
          for (int k = 0; k < kTopK; ++k) shared.terms[cell][k] = arrival.terms[k];
          const short rows = kRowForEachTerm ? clamp(arrival.rows, 0, Slots::kMostUnits) : 1;
          return Cell{nullptr, short(clamp(arrival.tag, 0, kTopK)), rows, cell};
        });
        fill(Replies<Team>{batch, shared});
        producer.publish(batch);
      });
}

template <class Team>
using Homecoming = Batch<Team, HomeEnds::kMost>;

template <class Team>
struct ReplyReceiverShared {
  typename Homecoming<Team>::Cells cells;
  u32 claimed;
  bool has_come[HomeEnds::kMost];
};

// drain(batch, job) reads the replies to the first `rows` tokens. For `amend` see Consumer::open.
template <class Team, class Slots, class Amend, class Drain>
__device__ inline void receive_replies(const Call& call, ReplyReceiverShared<Team>& shared,
                                       const HomeEnds& ends, int rows, int most_shares, Amend amend,
                                       Drain drain) {
  Consumer<Team, Slots, HomeEnds, false> consumer{call, ends, shared.has_come};
  const bool is_long = Call::is_long(ends.tokens);
  // With masks, blocks that shared a row could disagree on whether a reply has come.
  const Work work{call.step.received, max(ends.tokens, rows), is_long,
                  Homecoming<Team>::kMostTokens, is_long || kMasks ? 1 : most_shares};
  const Jobs<Team> jobs(call, work, dealing_of_receivers(work));
  consumer.look_ahead(Homecoming<Team>{jobs.first_tokens(), {0, ends.size()}, shared.cells});
  consumer.await_headers(true);
  jobs.for_each(&call.work().receiving, shared.claimed, [&](const Job& job) {
    const Homecoming<Team> batch{job.tokens, {0, ends.size()}, shared.cells};
    consumer.open(batch, amend);
    // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
    if (job.is_last) ptx::admit_next_kernel();
    Homecoming<Team> wanted = batch;
    wanted.tokens.end = clamp(rows, batch.tokens.begin, batch.tokens.end);
    drain(wanted, job);
    consumer.release(batch, is_long);
  });
}
