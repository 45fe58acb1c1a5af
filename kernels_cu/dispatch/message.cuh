// A dispatch message: a header, then one slot for each token, in token order. A sender may keep the
// rows and scales for the receivers to fetch: those of token t are then in slot t of its own
// mailbox. A parcel is a message for a whole node, which a relay takes apart.
#pragma once

#include "exchange/routing.cuh"

struct Header {
  int num_slots;
  int keeps_rows;
  int tokens_per_expert[kMostLocalExperts];
  int first_reply[kExact ? kMostLocalExperts : 1];  // With a reply per expert: see replies.cuh.
};

struct ParcelHeader {
  int num_slots;
  Header headers[kRanksPerNode];
};

// One of a token's top-k choices, as the receiving rank needs it.
struct alignas(8) Choice {
  short local_expert = kNone;  // Stays so if it is another rank's, or repeats an earlier choice.
  u16 position = 0;            // Among the sender's tokens for that expert.
  float weight = 0.0f;
};

struct Ticket {
  Choice choices[kTopK];
  int token;
};

// In a parcel: the choices of all the node's ranks, and for each the slot that it is bound for.
struct ForwardedTicket : Ticket {
  Place places[kTopK];
};

// A slot holds the payload, the scales and the ticket, less what a direct dispatch puts in place.
static_assert((kForward ? sizeof(ParcelHeader) : sizeof(Header)) <= kHeaderBytes);
static_assert(kTicketOffset + (kForward ? sizeof(ForwardedTicket) : sizeof(Ticket)) <= kSlotBytes);

__device__ inline i64 offset_of_slot(int slot) { return kHeaderBytes + i64(slot) * kSlotBytes; }

// Lane k holds a token's choice number k and the slot for it. One lane `leads` for each slot.
__device__ inline void write_tickets(char* slot, bool leads, Choice choice, int token) {
  for_each_address<kTopK>(leads ? slot : nullptr, [&](char* to) {
    Ticket& ticket = *reinterpret_cast<Ticket*>(to + kTicketOffset);
    if (lane_id() < kTopK) ticket.choices[lane_id()] = to == slot ? choice : Choice{};
    if (lane_id() == 0) ticket.token = token;
  });
}
