// What a dispatch's send says about one token: to its ranks, and in the handle. The whole warp
// calls these, and lane k has the weight of choice number k.
#pragma once

#include "dispatch/route.cuh"

__device__ inline void send_tickets(const Send& send, const Route& route, int token, float weight) {
  const int k = lane_id();

  // An expert that is named twice gets the sum of the weights, at its first mention.
  const u32 mentions = lanes_sharing(route.expert);
  const int first_mention = first_lane(mentions);
  float summed = weight;
  for (u32 repeats = lanes_where(route.expert != kNone && first_mention != k); repeats;
       repeats = without_first(repeats)) {
    const float repeated = from_lane(weight, first_lane(repeats));
    if (mentions >> first_lane(repeats) & 1) summed += repeated;
  }

  const Choice own{short(route.expert - first_expert_of(route.rank)), u16(route.position), summed};
  write_tickets(route.slot, route.leads, first_mention == k ? own : Choice{}, token);
  if constexpr (kForward) {
    const bool leads_parcel = route.leads && is_forwarded(send.self.rank, route.rank);
    for_each_address<kTopK>(leads_parcel ? route.slot : nullptr, [&](char* slot) {
      auto& ticket = *reinterpret_cast<ForwardedTicket*>(slot + kTicketOffset);
      const Place place = slot == route.slot ? Place::of(route.rank, route.slot_index) : Place{};
      if (k < kTopK) ticket.places[k] = place;
    });
  }
}

__device__ inline void record_choices(const Routing& routing, const Route& route, int token,
                                      float weight, bool reply_per_expert) {
  const int reply = kExact && reply_per_expert ? route.position : route.reply().number;
  if (lane_id() >= kTopK) return;
  const int entry = token * kTopK + lane_id();
  routing.experts()[entry] = route.expert;
  routing.weights()[entry] = weight;
  routing.replies()[entry] = reply;
}
