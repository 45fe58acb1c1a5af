// Replies are the rows that combine sends home. A rank's sum for a token returns to the slot in
// which the token left. With a reply per expert they lie in one run through the home's mailboxes,
// ordered by expert and then by token, so that one rank's are still contiguous.
#pragma once

#include "exchange.cuh"
#include "routing.cuh"

constexpr int kMostExpertReplies = kMaxTokens * kTopK;

// These two are null if the home rank is lost.
__device__ inline char* reply_of_rank(const Send& send, const Arrival& arrival) {
  char* message = send.message_for(arrival.source);
  return message ? message + i64(arrival.slot) * kRowBytes : nullptr;
}

// `reply` counts from this rank's first to that home.
__device__ inline char* reply_of_expert(const Send& send, const Routing& routing, int home,
                                        int reply) {
  const Span span = routing.spans()[home].within(kMostExpertReplies, kMostRepliesToOne);
  char* all = send.mailbox_at(home, 0);
  if (!all || !in_range(reply, span.count)) return nullptr;
  if (are_neighbours(send.self.rank, home)) return all + i64(span.first + reply) * kRowBytes;
  return send.message_for(home) + i64(reply) * kRowBytes;
}

// The whole grid consigns the replies to far homes, unless the relays are to fetch them.
__device__ inline void consign_replies(const Send& send, const Routing& routing, bool per_expert) {
  constexpr bool kPuts = kHasNetwork && !kRelaysSum;
  for (int home = spare_thread_id(); kPuts && home < kRanks; home += grid_threads()) {
    char* to = send.mailbox_at(home, per_expert ? 0 : send.self.rank);
    if (!to || are_neighbours(send.self.rank, home)) continue;
    Span span = routing.spans()[home];
    span = per_expert ? span.within(kMostExpertReplies, kMostRepliesToOne)
                      : Span{0, clamp(span.count, 0, kMaxTokens)};
    send.consign(home, send.message_for(home), to + i64(span.first) * kRowBytes,
                 i64(span.count) * kRowBytes);
  }
}
