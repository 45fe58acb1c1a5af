// A dispatch message: a header, then one slot for each token, in token order. A sender may keep the
// rows and scales for the receivers to fetch: those of token t are then in slot t of its own
// mailbox.
#pragma once

#include "basics.cuh"

struct Header {
  int num_slots;
  int keeps_rows;
  int tokens_per_expert[kMostLocalExperts];
};

// One of a token's top-k choices, as the receiving rank needs it.
struct alignas(8) Choice {
  short local_expert;  // kNone if it is another rank's, or repeats an earlier choice.
  u16 position;        // Among the sender's tokens for that expert.
  float weight;
};

struct Ticket {
  Choice choices[kTopK];
  int token;
};

// A slot holds the payload, the scales and the ticket, less what a direct dispatch puts in place.
static_assert(sizeof(Header) <= kHeaderBytes && kTicketOffset + sizeof(Ticket) <= kSlotBytes);

__device__ inline i64 offset_of_slot(int slot) { return kHeaderBytes + i64(slot) * kSlotBytes; }
