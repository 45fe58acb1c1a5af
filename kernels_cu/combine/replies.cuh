// Replies are the rows that combine sends home. A rank's sum for a token returns to the slot in
// which the token left. With a reply per expert they lie in one run through the home's mailboxes,
// ordered by expert and then by token, so that one rank's are still contiguous.
#pragma once

#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"

// A masked rank may wake up and reply at any time, so where ranks can be masked each one has a run
// of its own, in its own mailbox.
constexpr int kRepliesInARun = kMasks ? kMostRepliesToOne : kMaxTokens * kTopK;
__device__ inline int first_mailbox_for(int rank) { return kMasks ? rank : 0; }

// At home: where in its run the reply to an expert's token number `position` is.
__device__ inline int reply_number(const Routing& routing, int expert, u32 position) {
  const int* first = routing.first_replies();
  return position + first[expert] - (kMasks ? first[first_expert_of(rank_of(expert))] : 0);
}

// This rank's part of the run at `home`.
__device__ inline Span replies_to(const Routing& routing, int home) {
  const Span span = routing.spans()[home];
  return Span{kMasks ? 0 : span.first, span.count}.within(kRepliesInARun, kMostRepliesToOne);
}

// These two are null if the home rank is lost.
__device__ inline char* reply_of_rank(const Send& send, const Arrival& arrival) {
  char* message = send.message_for(arrival.source);
  return message ? message + i64(arrival.slot) * kRowBytes : nullptr;
}

// `reply` counts from this rank's first to that home.
__device__ inline char* reply_of_expert(const Send& send, const Routing& routing, int home,
                                        int reply) {
  const Span span = replies_to(routing, home);
  char* all = send.mailbox_at(home, first_mailbox_for(send.self.rank));
  if (!all || !in_range(reply, span.count)) return nullptr;
  if (are_neighbours(send.self.rank, home)) return all + i64(span.first + reply) * kRowBytes;
  return send.message_for(home) + i64(reply) * kRowBytes;
}

// The whole grid consigns the replies to far homes, unless the relays are to fetch them.
__device__ inline void consign_replies(const Send& send, const Routing& routing, bool per_expert) {
  constexpr bool kPuts = kHasNetwork && !kRelaysSum;
  for (int home = spare_thread_id(); kPuts && home < kRanks; home += grid_threads()) {
    char* to =
        send.mailbox_at(home, per_expert ? first_mailbox_for(send.self.rank) : send.self.rank);
    if (!to || are_neighbours(send.self.rank, home)) continue;
    const Span span = per_expert ? replies_to(routing, home)
                                 : Span{0, clamp(routing.spans()[home].count, 0, kMaxTokens)};
    send.consign(home, send.message_for(home), to + i64(span.first) * kRowBytes,
                 i64(span.count) * kRowBytes);
  }
}
