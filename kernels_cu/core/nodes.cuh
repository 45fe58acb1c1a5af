// Which ranks share a node: runs of kRanksPerNode, the last perhaps shorter. Ranks on the same node
// are P2P-mapped. All others are RDMA peers, which are reached by puts.
#pragma once

#include "core/warp.cuh"

constexpr int kRanks = given::kRanks;
constexpr int kRanksPerNode = given::kRanksPerNode;
constexpr int kNodes = ceil_div(kRanks, kRanksPerNode);
constexpr bool kHasNetwork = kNodes > 1;

__device__ inline int node_of(u32 rank) { return kHasNetwork ? rank / kRanksPerNode : 0; }
__device__ inline int first_rank_of(int node) { return node * kRanksPerNode; }
__device__ inline int ranks_in(int node) {
  return min(kRanksPerNode, kRanks - first_rank_of(node));
}
__device__ inline Run ranks_on_node_of(int rank) {
  return Run{0, kRanks}.part(node_of(rank), kRanksPerNode);
}
__device__ inline bool on_same_node(int rank, int peer) { return node_of(rank) == node_of(peer); }

// These number the other nodes, and the RDMA peers, as `rank` sees them.
__device__ inline int other_node_index(int rank, int node) { return node - (node > node_of(rank)); }
__device__ inline int other_node(int rank, int index) { return index + (index >= node_of(rank)); }
__device__ inline int rdma_peer_index(int rank, int peer) {
  return peer < rank ? peer : peer - ranks_in(node_of(rank));
}

// The rank of a node that forwards for a source elsewhere, its client: the one with the same local
// index, if the node has that.
__device__ inline int relay_for(int source, int node) {
  return first_rank_of(node) + source % kRanksPerNode % ranks_in(node);
}

__device__ inline int clients_per_node(int relay) {
  return ceil_div(kRanksPerNode, ranks_in(node_of(relay)));
}

__device__ inline int client_index(int relay, int source) {
  const int within_node = source % kRanksPerNode / ranks_in(node_of(relay));
  return other_node_index(relay, node_of(source)) * clients_per_node(relay) + within_node;
}

// The inverse of client_index. It is kRanks for an index that no source has.
__device__ inline int client_at(int relay, int index) {
  const int node = other_node(relay, index / clients_per_node(relay));
  const int local =
      relay % kRanksPerNode + index % clients_per_node(relay) * ranks_in(node_of(relay));
  return local < ranks_in(node) ? first_rank_of(node) + local : kRanks;
}
