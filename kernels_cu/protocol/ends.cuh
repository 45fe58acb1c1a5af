// The links that each stage of a call uses. A dispatch runs from home ends to expert ends, if it is
// forwarded by way of a relay's client ends and member ends. A combine runs the other way.
//
// Each kind has size(), the End of a link, and the number of tokens whose turn comes on it.
#pragma once

#include "protocol/call.cuh"

// A relay has a link for each rank of its node and each client.
__device__ inline int relay_link(int relay, int client, int member) {
  return kRanks + client_index(relay, client) * ranks_on_node_of(relay).size() + member;
}
// Those links' mailboxes hold only replies, so the first can take the client's own dispatches.
__device__ inline int client_link(int relay, int client) { return relay_link(relay, client, 0); }

constexpr int kMostRdmaPeers = (kNodes - 1) * kRanksPerNode;

// A link between two ranks that is not by way of a relay.
__device__ inline End plain_end(const Call& call, int peer) {
  const int self = call.self.rank;
  const int outbox = on_same_node(self, peer) ? kNone : rdma_peer_index(self, peer);
  return {call.link_here(peer), call.link_at(peer, self), peer, peer, outbox};
}

// For this rank's own tokens: a link to each rank. If they are forwarded, one to each rank of this
// node and one to a relay on each other node.
struct HomeEnds {
  static constexpr int kMost = kForwards ? kRanksPerNode + kNodes - 1 : kRanks;
  static constexpr int kOutboxes = kForwards ? kNodes - 1 : kMostRdmaPeers;

  const Call& call;
  int tokens;
  int idle_link = kNone;  // It has a header, but no token takes it.

  __device__ int size() const { return kForwards ? node().size() + kNodes - 1 : kRanks; }
  __device__ int tokens_on(int link) const { return link == idle_link ? 0 : tokens; }

  __device__ int link_to(int rank) const {
    if (!kForwards) return rank;
    if (node().has(rank)) return rank - node().begin;
    return node().size() + other_node_index(call.self.rank, node_of(rank));
  }

  // The ranks that the link leads to: its peer, or all of a relay's node.
  __device__ Run ranks_behind(int link) const {
    const End end = (*this)[link];
    return kForwards && end.is_rdma() ? ranks_on_node_of(end.peer) : Run{end.peer, end.peer + 1};
  }

  __device__ End operator[](int link) const {
    if (!kForwards) return plain_end(call, link);
    if (link < node().size()) return plain_end(call, node().begin + link);
    const int self = call.self.rank;
    const int outbox = link - node().size();
    const int relay = relay_for(self, other_node(self, outbox));
    return {call.link_here(relay), call.link_at(relay, client_link(relay, self)), relay, relay,
            outbox};
  }

 private:
  __device__ Run node() const { return ranks_on_node_of(call.self.rank); }
};

// For the tokens that come to this rank's experts: a link for each source.
struct ExpertEnds {
  static constexpr int kMost = kRanks;
  static constexpr int kOutboxes = kForwards ? 0 : kMostRdmaPeers;

  const Call& call;
  const int* tokens_from;
  int idle_link = kNone;

  __device__ int size() const { return kRanks; }
  __device__ int tokens_on(int source) const {
    return source == idle_link ? 0 : tokens_from[source];
  }

  __device__ End operator[](int source) const {
    const int self = call.self.rank;
    if (!kForwards || on_same_node(self, source)) return plain_end(call, source);
    const int relay = relay_for(source, node_of(self));
    Link* there = call.link_at(relay, relay_link(relay, source, self % kRanksPerNode));
    return {call.link_here(source), there, relay, source};
  }
};

// At a relay: a link to each source that it forwards for.
struct ClientEnds {
  static constexpr int kMost = larger(given::kMostClients, 1);
  static constexpr int kOutboxes = given::kMostClients;

  const Call& call;
  const int* tokens_from;  // By link.

  __device__ int size() const { return (kNodes - 1) * clients_per_node(call.self.rank); }
  __device__ int tokens_on(int link) const { return tokens_from[link]; }

  __device__ End operator[](int link) const {
    const int self = call.self.rank;
    const int client = client_at(self, link);
    if (client == kRanks) return {};
    return {call.link_here(client_link(self, client)), call.link_at(client, self), client, client,
            link};
  }
};

// At a relay: for each of those clients, a link to each rank of this node.
struct MemberEnds {
  static constexpr int kMost = larger(kLinks - kRanks, 1);
  static constexpr int kOutboxes = 0;

  ClientEnds clients;

  __device__ int members() const { return ranks_on_node_of(clients.call.self.rank).size(); }
  __device__ int size() const { return clients.size() * members(); }
  __device__ int tokens_on(int link) const { return clients.tokens_on(link / members()); }
  __device__ Run links_for(int client) const { return Run{0, size()}.part(client, members()); }

  __device__ End operator[](int link) const {
    const Call& call = clients.call;
    const int self = call.self.rank;
    const int client = client_at(self, link / members());
    if (client == kRanks) return {};
    const int member = ranks_on_node_of(self).begin + link % members();
    Link* here = call.link_here(relay_link(self, client, link % members()));
    return {here, call.link_at(member, client), member, client};
  }
};
