// The send of combine_weights: a number for each of an arrival's choices goes to the token's home,
// where a mailbox holds [kMaxTokens, kTopK] of them. A thread takes one choice at a time.

#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"

struct Params {
  Endpoint self;
  const float* values;  // [capacity, kTopK] in the rank layout, else [capacity].
  Routing routing;
  int capacity;
  int by_rank;
  u32 signature;
};

constexpr int kMessageBytes = kMaxTokens * kTopK * sizeof(float);
static_assert(kMessageBytes <= kMailboxBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    weights_send(const __grid_constant__ Params p) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const RoutingSummary summary = p.routing.summary();
  const Send send(p.self, p.signature + summary.call);
  for (int entry = spare_thread_id(); entry < summary.arrivals() * kTopK; entry += grid_threads()) {
    const Arrival arrival = p.routing.arrivals()[entry / kTopK];
    const int k = entry % kTopK;
    // In the rank layout a token's only row is its first term.
    const int row = p.routing.terms()[p.by_rank ? entry - k : entry].row;
    if (!arrival.is_valid() || row == kNone) continue;
    const float value =
        in_range(row, p.capacity) ? p.values[p.by_rank ? i64(row) * kTopK + k : row] : 0.0f;
    auto* home = reinterpret_cast<float*>(send.message_for(arrival.source));
    if (home) home[arrival.token * kTopK + k] = value;
  }
  for (int home = spare_thread_id(); kHasNetwork && home < kRanks; home += grid_threads()) {
    char* to = send.mailbox_at(home, p.self.rank);
    if (to && !are_neighbours(p.self.rank, home)) {
      send.consign(home, send.message_for(home), to, kMessageBytes);
    }
  }
  send.publish();
}
