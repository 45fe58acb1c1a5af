// What a dispatch's send says about all of its tokens: the headers, and how much is to be put.
#pragma once

#include "common/tally.cuh"
#include "dispatch/message.cuh"
#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"

// Null if the way there is lost.
__device__ inline Header* header_for(const Send& send, int rank) {
  char* message = send.message_for(next_hop(send.self.rank, rank));
  if (!message || !is_forwarded(send.self.rank, rank)) return reinterpret_cast<Header*>(message);
  return &reinterpret_cast<ParcelHeader*>(message)->headers[rank % kRanksPerNode];
}

// The whole block calls these, with a tally of all tokens.
__device__ inline void send_headers(const Send& send, const Tally& tally, bool keeps_rows) {
  // From the far end of the block, where warps have the least to do.
#pragma unroll 1
  for (int bin = kThreads - 1 - threadIdx.x; bin < kExperts + kRanks; bin += kThreads) {
    const int rank = bin < kExperts ? rank_of(bin) : bin - kExperts;
    Header* header = header_for(send, rank);
    if (!header) continue;
    if (bin < kExperts) {
      header->tokens_per_expert[bin - first_expert_of(rank)] = tally.total(bin);
      continue;
    }
    header->num_slots = tally.total(bin);
    header->keeps_rows = keeps_rows;
    if (kForward && relays_for(rank, send.self.rank)) {
      auto* parcel = reinterpret_cast<ParcelHeader*>(send.message_for(rank));
      parcel->num_slots = tally.total(bin_of_node(node_of(rank)));
    }
  }
}

// See replies.cuh.
__device__ inline void number_replies(const Send& send, const Tally& tally,
                                      const Routing& routing) {
  if (warp_id() != 0) return;
  RunningSum replies;
#pragma unroll 1
  for (int base = 0; base < kExperts; base += kLanes) {
    const int expert = base + lane_id();
    const int first = replies.add(expert < kExperts ? tally.total(expert) : 0);
    if (expert >= kExperts) continue;
    routing.first_replies()[expert] = first;
    const int rank = rank_of(expert);
    if (Header* header = header_for(send, rank)) {
      header->first_reply[expert - first_expert_of(rank)] = first;
    }
  }
}

// The whole block calls this, with a tally of the tokens that are packed so far.
__device__ inline void consign_messages(const Send& send, const Tally& tally) {
  const int self = send.self.rank;
  for (int peer = threadIdx.x; peer < kRanks; peer += kThreads) {
    char* buffer = send.self.state->buffer_of[peer];
    if (!buffer || !puts_to(kForward ? kToRelays : kToPeers, self, peer)) continue;
    char* to = kForward ? send.relay_box_in(buffer, peer, self) : send.mailbox_in(buffer, self);
    const int slots = tally.total(kForward ? bin_of_node(node_of(peer)) : bin_of_rank(peer));
    send.consign(peer, send.message_for(peer), to, offset_of_slot(slots));
  }
}
