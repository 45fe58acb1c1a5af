// Which ranks share a node: runs of kRanksPerNode, the last perhaps shorter. Neighbours map each
// other's memory. All other ranks are far, and reached by puts.
#pragma once

#include "common/basics.cuh"

constexpr int kNodes = ceil_div(kRanks, kRanksPerNode);
constexpr bool kHasNetwork = kNodes > 1;

__device__ inline int node_of(u32 rank) { return kHasNetwork ? rank / kRanksPerNode : 0; }
__device__ inline int first_rank_of(int node) { return node * kRanksPerNode; }
__device__ inline int ranks_in(int node) {
  return min(kRanksPerNode, kRanks - first_rank_of(node));
}
__device__ inline bool are_neighbours(int rank, int peer) { return node_of(rank) == node_of(peer); }

// Numbers the ranks that are far from `rank`.
__device__ inline int far_index(int rank, int peer) {
  return peer < rank ? peer : peer - ranks_in(node_of(rank));
}

// The rank of a node that forwards for a far source: the one with the same local index, if any.
__device__ inline int relay_for(int source, int node) {
  return first_rank_of(node) + source % kRanksPerNode % ranks_in(node);
}

__device__ inline bool relays_for(int rank, int source) {
  return !are_neighbours(rank, source) && relay_for(source, node_of(rank)) == rank;
}

__device__ inline bool is_forwarded(int source, int rank) {
  return kForward && !are_neighbours(source, rank);
}

// To whom a source hands a token that is for `rank`.
__device__ inline int next_hop(int source, int rank) {
  return is_forwarded(source, rank) ? relay_for(source, node_of(rank)) : rank;
}

// Numbers the sources that `rank` relays for.
__device__ inline int client_index(int rank, int source) {
  const int size = ranks_in(node_of(rank));
  const int far_node = node_of(source) - (source > rank);
  return far_node * ceil_div(kRanksPerNode, size) + source % kRanksPerNode / size;
}

// Whether a call that takes this way over the network has a message from one rank to the other.
__device__ inline bool puts_to(int way, int from, int to) {
  if (way == kToRelays) return relays_for(to, from);
  if (way == kFromRelays) return relays_for(from, to);
  return !are_neighbours(from, to);
}
