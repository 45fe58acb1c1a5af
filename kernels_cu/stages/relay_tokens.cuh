// Dispatch's relay: copies the slots that its clients have put here to the ranks of this node, just
// as those clients would have written them. A job is a few tokens of one client.
#pragma once

#include "core/row_copy.cuh"
#include "protocol/consumer.cuh"
#include "protocol/ends.cuh"
#include "protocol/producer.cuh"
#include "stages/message.cuh"

template <class Team>
struct RelayTokens {
  using Copy = RowCopy<Team, kFilledSlotBytes>;
  using Incoming = Batch<Team, 1>;
  using Outgoing = Batch<Team, kRanksPerNode>;

  struct Shared {
    typename Copy::Shared copy;
    typename Incoming::Cells incoming;
    typename Outgoing::Cells outgoing;
    AnnouncerShared<Team, MemberEnds> announcer;
    int tokens_from[ClientEnds::kMost];
    u32 claimed;
    bool has_come[ClientEnds::kMost];
  };

  __device__ RelayTokens(const Call& call, Shared& shared)
      : call_(call),
        shared_(shared),
        clients_{call, {call, shared.tokens_from}, shared.has_come},
        members_{call, {clients_.ends}},
        copy_(shared.copy) {}

  __device__ void run() {
    const int clients = clients_.ends.size();
    clients_.await_counts(false, shared_.tokens_from, kMaxTokens);
    forward_headers();
    const int longest = largest_of(shared_.tokens_from, clients);
    const Work work{call_.step.relayed,    longest, Call::is_long(longest),
                    Outgoing::kMostTokens, clients, Sharing::kAlways};
    jobs_of_senders<Team>(call_.step, work, true)
        .for_each(call_, &WorkCounters::relaying, shared_.claimed, [&](const Job& job) {
          if (job.share.size() == 0) return Team::sync();
          forward(job);
        });
  }

 private:
  __device__ void forward_headers() const {
    const int members = members_.ends.members();
    // A client whose header has not come is lost, and so its links are left out.
    const auto jobs = header_jobs<Team>(call_.step, call_.step.relayed, members_.ends.size());
    members_.announce(
        jobs, &WorkCounters::relaying_headers, shared_.announcer, [&](int link, char* mailbox) {
          const auto* headers = reinterpret_cast<const Header*>(clients_.header_on(link / members));
          const auto* from = reinterpret_cast<const int*>(&headers[link % members]);
          constexpr int kFields = sizeof(Header) / sizeof(int);
          for_each_lane<kFields>(kFields,
                                 [&](int i) { reinterpret_cast<int*>(mailbox)[i] = from[i]; });
        });
  }

  __device__ int link_for(int client, const Choice& choice) const {
    const Run node = ranks_on_node_of(call_.self.rank);
    const int rank = rank_of(first_expert_of(node.begin) + choice.expert());
    if (choice.expert() == kNone || !node.has(rank)) return kNone;
    return members_.ends.links_for(client).begin + rank - node.begin;
  }

  __device__ void forward(const Job& job) {
    const int client = job.share.begin;
    const Incoming incoming{job.tokens, job.share, shared_.incoming};
    const Outgoing outgoing{job.tokens, members_.ends.links_for(client), shared_.outgoing};
    clients_.open(incoming);
    members_.open(outgoing, [&](int token, int link) {
      char* slot = incoming.at(token, client).slot;
      short tag = 0;
#pragma unroll 8
      for (int k = kTopK - 1; slot && k >= 0; --k) {
        if (link_for(client, metadata_in(slot).choices[k]) == link) tag = k + 1;
      }
      return Cell{nullptr, tag};
    });
    incoming.template for_each_slot<Copy::kChunks>(
        [&](const Cell& from, int token, int, int chunk) {
          copy_.start(from.slot, chunk, false);
          const int k = lane_id();
          const Cell to = outgoing.at(
              token, k < kTopK ? link_for(client, metadata_in(from.slot).choices[k]) : kNone);
          copy_.finish(to.tag == k + 1 ? to.slot : nullptr, chunk, false);
        });
    copy_.precede_release();
    members_.publish(outgoing);
    clients_.release(incoming, job.is_long);
  }

  const Call& call_;
  Shared& shared_;
  const Consumer<Team, TokenSlots, ClientEnds, Copy::kUsesTma> clients_;
  const Producer<Team, TokenSlots, MemberEnds, Copy::kUsesTma> members_;
  Copy copy_;
};
