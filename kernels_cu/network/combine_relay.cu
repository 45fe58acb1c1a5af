// One wave of a forwarded combine: sums the neighbours' replies to each token that this rank
// forwarded, so that one row crosses back. A warp takes one piece of one token at a time.

#include "combine/weighted_sum.cuh"
#include "exchange/exchange.cuh"
#include "exchange/routing.cuh"
#include "network/wave.cuh"

struct Params {
  Endpoint self;
  Routing routing;
  int wave;
  u32 signature;
};

__device__ char* sums_for(const Receive& receive, int source) {
  return receive.relay_box_in(receive.own_buffer(), receive.self.rank, source);
}

// Lane k holds the token's choice number k.
__device__ void sum_piece(const Params& p, const Receive& receive, const Arrived& arrived,
                          RelayedSlot slot, int piece) {
  const Place* places = p.routing.forwarded(p.self.rank, slot.source, slot.index);
  const Place place = lane_id() < kTopK ? places[lane_id()] : Place{};
  const char* row = nullptr;
  if (place.is_valid() && are_neighbours(place.rank(), p.self.rank) && arrived[place.rank()]) {
    row = receive.outbox_in(arrived[place.rank()], slot.source) + i64(place.slot()) * kRowBytes;
  }
  WeightedSum sum(piece);
  sum.add(row, 1.0f);
  sum.store(sums_for(receive, slot.source) + i64(slot.index) * kRowBytes);
}

// A source cannot tell that a neighbour's share is missing from a sum, so then it gets none.
__device__ void consign_sums(const Params& p, const Receive& receive, const Arrived& arrived,
                             int source) {
  const int node = node_of(p.self.rank);
  for (int rank = first_rank_of(node); rank < first_rank_of(node) + ranks_in(node); ++rank) {
    if (receive.has_lost(rank) || !arrived[rank] || Receive::has_lost_in(arrived[rank], source)) {
      receive.lose(source, kCutOff, kCombine);
    }
  }
  if (blockIdx.x != 0 || !arrived[source]) return;
  const int most = min((p.wave + 1) * kWaveTokens, kMaxTokens);
  receive.consign(source, sums_for(receive, source),
                  receive.mailbox_in(arrived[source], p.self.rank),
                  i64(clamp(p.routing.parcel_slots()[source], 0, most)) * kRowBytes);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_relay(const __grid_constant__ Params p) {
  __shared__ Arrived arrived;
  __shared__ Wave wave;
  ptx::await_previous_kernel();

  const Receive receive(p.self, p.signature + p.routing.summary().call);
  wave.build(p.self.rank, p.wave, [&](int source) { return p.routing.parcel_slots()[source]; });
  receive.await_peers(arrived, kCombine);

  constexpr int kPieces = WeightedSum::kPerRow;
#pragma unroll 1
  for (u32 piece = grid_warp_id(); piece < wave.size() * kPieces; piece += grid_warps()) {
    sum_piece(p, receive, arrived, wave[piece / kPieces], piece % kPieces);
  }
  receive.confirm_reads(arrived, kCombine);
  __syncthreads();
  for (int source = threadIdx.x; source < kRanks; source += kThreads) {
    if (relays_for(p.self.rank, source)) consign_sums(p, receive, arrived, source);
  }
}
