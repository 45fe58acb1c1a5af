// Before a direct dispatch, an exchange of its own: one block tells every peer how many tokens this
// rank has for each expert and rank. The flag also says that this rank's result may be overwritten.

#include "common/tally.cuh"
#include "exchange/cache.cuh"
#include "exchange/exchange.cuh"

struct Params {
  Endpoint self;
  Ids ids;
  RunCounts counted;
  Signature signature;
};

static_assert(kBins * sizeof(int) <= kMailboxBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    dispatch_announce(const __grid_constant__ Params p) {
  __shared__ Tally tally;
  tally.clear();
  prefetch_control(p.self);
  prefetch(p.ids.data, 0, i64(p.ids.rows) * p.ids.row_bytes());
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();

  const Send send(p.self, p.signature.value());
  if (p.counted.counts) {
    tally.skip(p.counted, p.counted.runs);
  } else {
    tally.count(p.ids, p.ids.all());
  }
  for (int peer = warp_id(); peer < kRanks; peer += kWarps) {
    auto* counts = reinterpret_cast<int*>(send.message_for(peer));
    if (!counts) continue;
    for (int bin = lane_id(); bin < kBins; bin += kLanes) counts[bin] = tally.total(bin);
  }
  send.publish();
}
