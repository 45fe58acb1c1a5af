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
  int longest;

  // One warp calls this, as the Call begins. There are no tokens after a reset, since a rank that
  // was lost may never have got those that went to it.
  __device__ void load(const Endpoint& self, const Handle& handle, int rows) {
    int counts[ceil_div(kRanks, kLanes)], most = 0;
#pragma unroll
    for (int i = 0; i * kLanes < kRanks; ++i)
      counts[i] = handle->tokens_from[min(i * kLanes + lane_id(), kRanks - 1)];
    const bool is_stale = handle->summary.resets != self.state->resets;
#pragma unroll
    for (int i = 0; i * kLanes < kRanks; ++i) {
      const int rank = i * kLanes + lane_id();
      const int count = is_stale ? 0 : clamp(counts[i], 0, handle.most_tokens);
      if (rank < kRanks) of_rank[rank] = count;
      if (rank == self.rank) own = count;
      if (rank == self.rank && (is_stale || count > rows)) reject(self, is_stale, count);
      most = max(most, count);
    }
    most = __reduce_max_sync(kWholeWarp, most);
    if (lane_id() == 0) longest = most;
  }

 private:
  __device__ __noinline__ static void reject(const Endpoint& self, bool is_stale, int count) {
    if (blockIdx.x == 0) report_bad_input(self, is_stale ? kStaleHandle : kTooFewRows, count);
  }
};

// A reply's header has nothing in it.
template <class Slots, class Team>
__device__ inline void announce_replies(const Call& call, const Jobs<Team>& jobs,
                                        AnnouncerShared<Team, ExpertEnds>& shared,
                                        const TokenCounts& counts, int idle_link) {
  const Producer<Team, Slots, ExpertEnds, false> producer{call, {call, counts.of_rank, idle_link}};
  producer.announce(jobs, &WorkCounters::announcing, shared, [](int, char*) {});
}

// The replies of one job. A cell's note is its own index.
template <class Team>
using Replies = Batch<Team, kRanks, smaller(Team::kThreads, 2048 / kTopK)>;

// The plain way for a Maker (see SendReplies) to keep a job's terms: by cell and by choice.
template <class Team>
struct TermTable {
  using Shared = Term[Replies<Team>::kCells][kTopK];
  Shared& terms;

  __device__ void note(int cell, const Term (&given)[kTopK]) const {
#pragma unroll
    for (int k = 0; k < kTopK; ++k) terms[cell][k] = given[k];
  }
  __device__ void forget() const {}
  __device__ void start() const {}
};

template <class Team>
struct ReplySenderShared {
  typename Replies<Team>::Cells cells;
  u32 claimed;
};

// Combine's send: finds each job's arrivals in the handle, and has a Maker write their slots.
// Makers are SumRows, CopyRows and that of combine_weights.cu. A slot holds one row, or if
// kRowForEachTerm one for each term.
//
// In each job a thread calls maker.note(cell, terms) for each cell. Then the team calls
// maker.start(), which may begin to load, and maker.fill(replies) once the slots are free. If the
// first job was a wrong guess, maker.forget() drops its notes.
template <class Team, class Slots, bool kRowForEachTerm, class Maker>
struct SendReplies {
  using Shared = ReplySenderShared<Team>;

  // This runs before the previous kernel has ended, so it makes jobs for `expected_tokens`: most
  // often all ranks have as many as this one. No reply takes the `idle_link`.
  __device__ SendReplies(const Call& call, Shared& shared, const TokenCounts& counts,
                         const Handle& handle, int expected_tokens, int idle_link, Maker& maker)
      : call_(call),
        shared_(shared),
        maker_(maker),
        counts_(counts),
        handle_(handle),
        idle_link_(idle_link),
        jobs_(jobs_for(min(expected_tokens, handle.most_tokens))) {}

  // While the Call begins, so that the counts and the first arrivals take one round trip in all.
  __device__ void start() const { load_arrivals(jobs_.first); }

  __device__ void run() {
    const Producer<Team, Slots, ExpertEnds, Maker::kUsesTma> producer{
        call_, {call_, counts_.of_rank, idle_link_}};
    const bool are_jobs_kept = jobs_.suit(counts_.longest);
    if (!are_jobs_kept) {
      jobs_ = jobs_for(counts_.longest);
      maker_.forget();
      Team::sync();
    }
    bool is_loaded = are_jobs_kept && jobs_.first.tokens.size() > 0;
    jobs_.for_each(call_, &WorkCounters::sending, shared_.claimed, [&](const Job& job) {
      const Replies<Team> replies = replies_of(job);
      if (!is_loaded) {
        load_arrivals(job);
        Team::sync();
      }
      is_loaded = false;
      maker_.start();
      producer.open(replies, [&](int token, int home) {
        return shared_.cells[replies.index_of(token, home)];
      });
      maker_.fill(replies);
      producer.publish(replies);
    });
  }

 private:
  __device__ Jobs<Team> jobs_for(int tokens) const {
    const bool is_long = Call::is_long(tokens);
    const auto sharing = is_long ? Sharing::kNever : Sharing::kIfBlocksAreIdle;
    const Work work{call_.step.sent, tokens, is_long, Replies<Team>::kMostTokens, kRanks, sharing};
    return jobs_of_senders<Team>(call_.step, work, kCountsWaves);
  }

  __device__ Replies<Team> replies_of(const Job& job) const {
    return {job.tokens, job.share, shared_.cells};
  }

  // Reads the job's arrivals from the handle. That of a token which its rank did not have is stale,
  // and gets no slot.
  __device__ void load_arrivals(const Job& job) const {
    const Replies<Team> batch = replies_of(job);
    batch.for_each_cell([&](Cell& cell, int token, int home) {
      const int index = handle_.find(home, token);
      // Arrivals lie roughly in the order of their tokens, so a later job will want these.
      constexpr int kAhead = 512;
      if (job.is_long && index + kAhead < handle_.most_arrivals)
        ptx::prefetch(&handle_.arrivals[index + kAhead]);
      Arrival arrival = handle_.arrivals[max(index, 0)];
      const short tag = index == kNone ? 0 : clamp(arrival.tag, 0, kTopK);
      const int own = batch.index_of(token, home);
#pragma unroll
      for (int k = 0; k < kTopK; ++k) arrival.terms[k].row = tag > 0 ? arrival.terms[k].row : kNone;
      maker_.note(own, arrival.terms);
      const short rows = kRowForEachTerm ? clamp(arrival.rows, 0, Slots::kMostUnits) : 1;
      cell = {nullptr, tag, rows, own};
    });
  }

  const Call& call_;
  Shared& shared_;
  Maker& maker_;
  const TokenCounts& counts_;
  const Handle& handle_;
  const int idle_link_;
  Jobs<Team> jobs_;
};

// The replies to one job's tokens, at their home.
template <class Team>
using IncomingReplies = Batch<Team, HomeEnds::kMost>;

template <class Team>
struct ReplyReceiverShared {
  typename IncomingReplies<Team>::Cells cells;
  u32 claimed;
  bool has_come[HomeEnds::kMost];
};

// Reads the replies to the first `rows` tokens. Jobs may share out the `pieces` of a reply.
template <class Team, class Slots>
struct ReceiveReplies {
  // Before the previous kernel has ended.
  __device__ ReceiveReplies(const Call& call, ReplyReceiverShared<Team>& shared, int rows,
                            int pieces)
      : call_(call),
        shared_(shared),
        rows_(rows),
        pieces_(pieces),
        half_(likely_half(call)),
        jobs_(jobs_for(rows)),
        consumer_{call, {call, 0}, shared.has_come} {}

  // While the Call begins.
  __device__ void start() {
    consumer_.look_at_headers(half_);
    consumer_.look_at_flags(half_, batch_of(jobs_.first));
  }

  // drain(batch, job) does the reading. For `amend` see Consumer::open.
  template <class Amend, class Drain>
  __device__ void run(int tokens, int idle_link, Amend amend, Drain drain) {
    consumer_.ends.tokens = tokens;
    consumer_.ends.idle_link = idle_link;
    consumer_.await_headers(true);
    if (!jobs_.suit(tokens)) {
      jobs_ = jobs_for(tokens);
      consumer_.early_flag = 0;
    }
    jobs_.for_each(call_, &WorkCounters::receiving, shared_.claimed, [&](const Job& job) {
      const IncomingReplies<Team> batch = batch_of(job);
      consumer_.open(batch, amend);
      // Not earlier: blocks queued behind a wait could fill a GPU that the awaited rank shares.
      if (job.is_last) ptx::admit_next_kernel();
      IncomingReplies<Team> wanted = batch;
      wanted.tokens.end = clamp(rows_, batch.tokens.begin, batch.tokens.end);
      drain(wanted, job);
      consumer_.release(batch, job.is_long);
    });
  }

 private:
  __device__ Jobs<Team> jobs_for(int tokens) const {
    const bool is_long = Call::is_long(tokens);
    // With masks, blocks that shared a row could disagree on whether a reply has come.
    const auto sharing = is_long || kMasks ? Sharing::kNever : Sharing::kIfBlocksAreIdle;
    return jobs_of_receivers<Team>(call_.step,
                                   {call_.step.received, max(tokens, rows_), is_long,
                                    IncomingReplies<Team>::kMostTokens, pieces_, sharing});
  }

  __device__ IncomingReplies<Team> batch_of(const Job& job) const {
    return {job.tokens, {0, consumer_.ends.size()}, shared_.cells};
  }

  const Call& call_;
  ReplyReceiverShared<Team>& shared_;
  const int rows_;
  const int pieces_;
  const int half_;
  Jobs<Team> jobs_;
  Consumer<Team, Slots, HomeEnds, false> consumer_;
};
