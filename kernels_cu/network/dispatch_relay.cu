// One wave of forwarding: copies the slots that far sources have put here into the neighbours'
// mailboxes, just as those sources would have written them. A warp takes one chunk at a time.

#include "common/row_copy.cuh"
#include "dispatch/message.cuh"
#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"
#include "network/wave.cuh"

struct Params {
  Endpoint self;
  Routing routing;
  int wave;
  int is_last_wave;
  Signature signature;
};

// The row and its scales, as one.
using Copy = RowCopy<kTicketOffset>;

__device__ const char* parcel_of(const Receive& receive, int source) {
  return receive.relay_box_in(receive.own_buffer(), receive.self.rank, source);
}

// Null if that is no neighbour, or a lost one.
__device__ char* mailbox_at(const Receive& receive, int rank, int source) {
  if (!in_range(rank, kRanks) || !are_neighbours(rank, receive.self.rank)) return nullptr;
  char* buffer = receive.self.state->buffer_of[rank];
  return buffer ? receive.mailbox_in(buffer, source) : nullptr;
}

// Lane k holds the token's choice number k.
__device__ void forward(const Params& p, const Receive& receive, Copy& copy, RelayedSlot slot,
                        int chunk) {
  const char* from = parcel_of(receive, slot.source) + offset_of_slot(slot.index);
  copy.start(from, chunk);
  const auto& ticket = *reinterpret_cast<const ForwardedTicket*>(from + kTicketOffset);
  const int k = lane_id();
  const Place place = k < kTopK ? ticket.places[k] : Place{};
  char* mailbox = place.is_valid() ? mailbox_at(receive, place.rank(), slot.source) : nullptr;
  char* to = mailbox ? mailbox + offset_of_slot(place.slot()) : nullptr;
  const bool leads = first_lane(lanes_sharing(place.number)) == k;

  if (chunk == 0) {
    write_tickets(to, leads, k < kTopK ? ticket.choices[k] : Choice{}, ticket.token);
    if (kRelaysSum && k < kTopK) {
      p.routing.forwarded(p.self.rank, slot.source, slot.index)[k] = leads ? place : Place{};
    }
  }
  copy.finish(leads ? to : nullptr, chunk);
}

__device__ void forward_headers(const Params& p, const Receive& receive) {
  const int node = node_of(p.self.rank);
  for (int pair = grid_warp_id(); pair < kRanks * ranks_in(node); pair += grid_warps()) {
    const int source = pair / ranks_in(node);
    const int member = pair % ranks_in(node);
    if (!relays_for(p.self.rank, source)) continue;
    const auto& parcel = *reinterpret_cast<const ParcelHeader*>(parcel_of(receive, source));
    const bool has_come = !receive.has_lost(source);
    if (member == 0 && lane_id() == 0) {
      p.routing.parcel_slots()[source] = has_come ? parcel.num_slots : 0;
    }
    auto* to = reinterpret_cast<int*>(mailbox_at(receive, first_rank_of(node) + member, source));
    if (!has_come || !to) continue;
    const auto* from = reinterpret_cast<const int*>(&parcel.headers[member]);
    for (int i = lane_id(); i < sizeof(Header) / sizeof(int); i += kLanes) to[i] = from[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch_relay(const __grid_constant__ Params p) {
  __shared__ Wave wave;
  Copy copy;
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const Receive receive(p.self, p.signature.value());
  copy.follow_acquire();
  wave.build(p.self.rank, p.wave, [&](int source) {
    if (receive.has_lost(source)) return 0;
    return reinterpret_cast<const ParcelHeader*>(parcel_of(receive, source))->num_slots;
  });
#pragma unroll 1
  for (u32 chunk = grid_warp_id(); chunk < wave.size() * Copy::kChunks; chunk += grid_warps()) {
    forward(p, receive, copy, wave[chunk / Copy::kChunks], chunk % Copy::kChunks);
  }
  copy.precede_release();
  if (!p.is_last_wave) return;
  forward_headers(p, receive);
  receive.pass_flags_on();
}
