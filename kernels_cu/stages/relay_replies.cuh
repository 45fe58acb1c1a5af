// Combine's relay: sums this node's replies to each token that it forwarded, so that one row
// crosses back. A job is a few tokens of one client.
#pragma once

#include "stages/reduce.cuh"
#include "stages/reply_rows.cuh"

template <class Team>
struct RelayReplies {
  using Incoming = Batch<Team, kRanksPerNode>;
  using Outgoing = Batch<Team, 1>;

  struct Shared {
    typename Incoming::Cells incoming;
    typename Outgoing::Cells outgoing;
    AnnouncerShared<Team, ClientEnds> announcer;
    int tokens_from[ClientEnds::kMost];
    u32 claimed;
    bool has_come[MemberEnds::kMost];
  };

  __device__ static void run(const Call& call, Shared& shared, const TokenCounts& counts) {
    const Producer<Team, ReplySlots, ClientEnds, false> clients{call, {call, shared.tokens_from}};
    const Consumer<Team, ReplySlots, MemberEnds, false> members{
        call, {clients.ends}, shared.has_come};
    const int num_clients = clients.ends.size();
    Team::template for_each<ClientEnds::kMost>(num_clients, [&](int link) {
      const int client = client_at(call.self.rank, link);
      shared.tokens_from[link] = client < kRanks ? counts.of_rank[client] : 0;
    });
    // So a relay's header also says that all ranks of its node have begun this call.
    members.await_headers(false);
    clients.announce(header_jobs<Team>(call.step, call.step.relayed, num_clients),
                     &WorkCounters::relaying_headers, shared.announcer, [](int, char*) {});

    const int longest = largest_of(shared.tokens_from, num_clients);
    const Work work{call.step.relayed,     longest,     Call::is_long(longest),
                    Incoming::kMostTokens, num_clients, Sharing::kAlways};
    jobs_of_senders<Team>(call.step, work, true)
        .for_each(call, &WorkCounters::relaying, shared.claimed, [&](const Job& job) {
          if (job.share.size() == 0) return Team::sync();
          const int client = job.share.begin;
          const Incoming incoming{job.tokens, members.ends.links_for(client), shared.incoming};
          const Outgoing outgoing{job.tokens, job.share, shared.outgoing};
          members.open(incoming);
          clients.open(outgoing,
                       [&](int token, int) { return Cell{nullptr, first_tag(incoming, token)}; });
          reduce<Team, false>(
              job.tokens, {0, HomeSum::kPerRow},
              [&](int token) { return Reply{incoming.by_tag(token).slot}; },
              [&](const HomeSum& sum, int token) {
                if (char* slot = outgoing.at(token, client).slot) sum.store_reply(slot);
              });
          clients.publish(outgoing);
          members.release(incoming, work.is_long);
        });
  }

 private:
  __device__ static short first_tag(const Incoming& replies, int token) {
    short first = 0;
#pragma unroll 1
    for (int link = replies.links.begin; link < replies.links.end; ++link) {
      const short tag = replies.at(token, link).tag;
      if (tag > 0 && (first == 0 || tag < first)) first = tag;
    }
    return first;
  }
};
