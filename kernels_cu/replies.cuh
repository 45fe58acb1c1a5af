// Replies are the rows that combine sends home. They are numbered through the mailboxes, kMaxTokens
// to each.
#pragma once

#include "exchange.cuh"

constexpr int kReplies = kMailboxes * kMaxTokens;

// A rank's sum for a token returns to the slot in which the token left.
__device__ inline int reply_of_rank(int rank, int slot) { return rank * kMaxTokens + slot; }
// With a reply per expert.
__device__ inline int reply_of_choice(int token, int k) { return token * kTopK + k; }

__device__ inline i64 offset_of_reply(int reply) { return i64(reply % kMaxTokens) * kRowBytes; }

// Null if the home rank is lost.
__device__ inline char* reply_row(const Send& send, int home, int reply) {
  char* mailbox = send.mailbox_at(home, reply / kMaxTokens);
  return mailbox ? mailbox + offset_of_reply(reply) : nullptr;
}

__device__ inline const char* reply_row(const Receive& receive, int reply) {
  return receive.mailbox(reply / kMaxTokens) + offset_of_reply(reply);
}
