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
__device__ inline void announce_replies(const Call& call, const Jobs<Team>& jobs,
                                        AnnouncerShared<Team, ExpertEnds>& shared,
                                        const TokenCounts& counts, int idle_link) {
  const Producer<Team, Slots, ExpertEnds, false> producer{call, {call, counts.of_rank, idle_link}};
  producer.announce(jobs, &call.work().announcing, shared, [](int, char*) {});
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

// A slot holds one unit, or if kRowForEachTerm one for each term.
template <class Team, class Slots, bool kRowForEachTerm>
struct SendReplies {
  using Shared = typename Replies<Team>::Shared;

  // Before the previous kernel has ended. Most often all ranks have as many tokens as this one.
  __device__ SendReplies(const Call& call, const Handle& handle, int expected_tokens)
      : call_(call), handle_(handle), jobs_(jobs_for(min(expected_tokens, kMaxTokens))) {}

  // While the Call begins, so that the counts and the first arrivals take one round trip in all.
  __device__ void start(Shared& shared) const { recall(shared, jobs_.first); }

  // After the Call has begun. Calls visit(row) for each row that the first job is likely to read,
  // if that has one token's for several homes. It is the first warp's work, whose cells those are.
  template <class Visit>
  __device__ void for_first_rows(const Shared& shared, Visit visit) const {
    const Job& job = jobs_.first;
    if (job.tokens.size() != 1 || job.share.size() < 2 || Team::warp() != 0) return;
    for_each_lane<kRanks * kTopK>(min(job.share.size(), kLanes) * kTopK, [&](u32 term) {
      if (shared.cells[term / kTopK].tag > 0) visit(shared.terms[term / kTopK][term % kTopK].row);
    });
    __syncwarp();
  }

  // fill(replies) writes them.
  template <bool kUsesTma, class Fill>
  __device__ void run(Shared& shared, const TokenCounts& counts, int idle_link, Fill fill) {
    const Producer<Team, Slots, ExpertEnds, kUsesTma> producer{call_,
                                                               {call_, counts.of_rank, idle_link}};
    const int longest = largest_of(counts.of_rank);
    const bool are_jobs_kept = jobs_.suit(longest);
    if (!are_jobs_kept) jobs_ = jobs_for(longest);
    bool is_recalled = are_jobs_kept && jobs_.first.tokens.size() > 0;
    jobs_.for_each(call_, &call_.work().sending, shared.claimed, [&](const Job& job) {
      if (!is_recalled) recall(shared, job);
      is_recalled = false;
      const Outgoing batch{job.tokens, job.share, shared.cells};
      producer.open(batch,
                    [&](int token, int home) { return shared.cells[batch.index_of(token, home)]; });
      fill(Replies<Team>{batch, shared});
      producer.publish(batch);
    });
  }

 private:
  using Outgoing = typename Replies<Team>::Outgoing;

  __device__ Jobs<Team> jobs_for(int tokens) const {
    const bool is_long = Call::is_long(tokens);
    const auto sharing = is_long ? Sharing::kNever : Sharing::kIfBlocksAreIdle;
    const Work work{call_.step.sent, tokens, is_long, Outgoing::kMostTokens, kRanks, sharing};
    return jobs_of_senders<Team>(call_.step, work, kCountsWaves);
  }

  // Reads the job's arrivals from the handle. That of a token which its rank did not have is never
  // used.
  __device__ void recall(Shared& shared, const Job& job) const {
    const Outgoing batch{job.tokens, job.share, shared.cells};
    batch.for_each_cell([&](Cell& cell, int token, int home) {
      const int index = handle_.find(home, token);
      if (index == kNone) return void(cell = {});
      // Arrivals lie roughly in the order of their tokens, so a later job will want these.
      constexpr int kAhead = 512;
      if (job.is_long && index + kAhead < handle_.most_arrivals)
        ptx::prefetch(&handle_.arrivals()[index + kAhead]);
      const Arrival arrival = handle_.arrivals()[index];
      const int own = batch.index_of(token, home);
#pragma unroll
      for (int k = 0; k < kTopK; ++k) shared.terms[own][k] = arrival.terms[k];
      const short rows = kRowForEachTerm ? clamp(arrival.rows, 0, Slots::kMostUnits) : 1;
      cell = {nullptr, short(clamp(arrival.tag, 0, kTopK)), rows, own};
    });
  }

  const Call& call_;
  const Handle& handle_;
  Jobs<Team> jobs_;
};

template <class Team>
using Homecoming = Batch<Team, HomeEnds::kMost>;

template <class Team>
struct ReplyReceiverShared {
  typename Homecoming<Team>::Cells cells;
  u32 claimed;
  bool has_come[HomeEnds::kMost];
};

// Reads the replies to the first `rows` tokens. Jobs may share out the `pieces` of a reply.
template <class Team, class Slots>
struct ReceiveReplies {
  // Before the previous kernel has ended.
  __device__ ReceiveReplies(const Call& call, int rows, int pieces)
      : call_(call), rows_(rows), pieces_(pieces), jobs_(jobs_for(rows)) {}

  // drain(batch, job) does the reading. For `amend` see Consumer::open.
  template <class Amend, class Drain>
  __device__ void run(ReplyReceiverShared<Team>& shared, const HomeEnds& ends, Amend amend,
                      Drain drain) {
    Consumer<Team, Slots, HomeEnds, false> consumer{call_, ends, shared.has_come};
    if (!jobs_.suit(ends.tokens)) jobs_ = jobs_for(ends.tokens);
    consumer.look_ahead(Homecoming<Team>{jobs_.first.tokens, {0, ends.size()}, shared.cells});
    consumer.await_headers(true);
    jobs_.for_each(call_, &call_.work().receiving, shared.claimed, [&](const Job& job) {
      const Homecoming<Team> batch{job.tokens, {0, ends.size()}, shared.cells};
      consumer.open(batch, amend);
      // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
      if (job.is_last) ptx::admit_next_kernel();
      Homecoming<Team> wanted = batch;
      wanted.tokens.end = clamp(rows_, batch.tokens.begin, batch.tokens.end);
      drain(wanted, job);
      consumer.release(batch, job.is_long);
    });
  }

 private:
  __device__ Jobs<Team> jobs_for(int tokens) const {
    const bool is_long = Call::is_long(tokens);
    // With masks, blocks that shared a row could disagree on whether a reply has come.
    const auto sharing = is_long || kMasks ? Sharing::kNever : Sharing::kIfBlocksAreIdle;
    return jobs_of_receivers<Team>(call_.step, {call_.step.received, max(tokens, rows_), is_long,
                                                Homecoming<Team>::kMostTokens, pieces_, sharing});
  }

  const Call& call_;
  const int rows_;
  const int pieces_;
  Jobs<Team> jobs_;
};
