// A direct combine: no row is sent. A rank's header says that its `y` is ready, and at which row
// the peer's tokens start. Each home then sums its tokens' rows where they lie.

#include "stages/reduce.cuh"
#include "stages/replies.cuh"

struct Params {
  Endpoint self;
  Step step;
  Signature signature;
  const u64* y_of;  // [kRanks] addresses of [capacity, kRowBytes].
  int capacity;
  Sums sums;
  Handle handle;
};

using NoSlots = Slots<0>;

struct ReceiverShared {
  const char* y_of[kRanks];  // Null if its header has not come.
  int first_rows[kRanks];
  bool has_come[kRanks];
};

struct Shared {
  SharedIfAny<Announcers, AnnouncerShared<Announcers, HomeEnds>> announce;
  SharedIfAny<Receivers, ReceiverShared> receive;
  CallShared call;
  TokenCounts counts;
};

template <class Team>
__device__ void offer(const Params& p, const Call& call, AnnouncerShared<Team, HomeEnds>& shared) {
  const Producer<Team, NoSlots, HomeEnds, false> producer{call, {call, 0}};
  const auto jobs = header_jobs<Team>(p.step, p.step.sent, kRanks);
  producer.announce(jobs, &WorkCounters::announcing, shared, [&](int home, char* header) {
    if (lane_id() == 0) *reinterpret_cast<int*>(header) = p.handle->first_arrival[home];
  });
}

// Lane k holds the token's choice number k.
__device__ Reply reply_to(const Params& p, const ReceiverShared& shared, int token, bool is_sent) {
  const int entry = token * kTopK + lane_id();
  const int expert = is_sent && lane_id() < kTopK ? p.handle.experts[entry] : kNone;
  const u32 ordinal = is_sent && lane_id() < kTopK ? p.handle.ordinals[entry] : 0;
  const int rank = in_range(expert, kExperts) ? rank_of(expert) : kNone;
  if (first_lane(lanes_sharing(rank)) != lane_id() || rank == kNone || !shared.y_of[rank])
    return {};
  const u32 row = shared.first_rows[rank] + ordinal;
  return {in_range(row, p.capacity) ? shared.y_of[rank] + i64(row) * kRowBytes : nullptr};
}

// Peers leave their `y` alone until they have this rank's next header, but one that has given up
// waiting goes on. It has raised its abort flag before, so if this team read anything newer, it
// sees that flag now.
template <class Team>
__device__ void confirm_reads(const Call& call) {
  Team::sync();
  Team::template for_each<kRanks>(kRanks, [&](int peer) {
    __threadfence_system();
    if (const int abort = notice_from(call, peer, &Notices::abort))
      give_up(call, plain_end(call, peer), abort);
  });
}

template <class Team>
__device__ void gather(const Params& p, const Call& call, ReceiverShared& shared, int tokens) {
  const Consumer<Team, NoSlots, HomeEnds, false> consumer{call, {call, 0}, shared.has_come};
  consumer.await_headers(true);
  ptx::admit_next_kernel();
  Team::template for_each<kRanks>(kRanks, [&](int rank) {
    const u64 y = p.y_of[rank];
    shared.first_rows[rank] = consumer.header_field(rank, 0);
    shared.y_of[rank] = shared.has_come[rank] ? reinterpret_cast<const char*>(y) : nullptr;
  });
  Team::sync();
  // Nothing here needs a barrier, so a warp is a team of its own, with a piece at a time.
#pragma unroll 1
  for (i64 piece = Team::warp() + i64(blockIdx.x) * Team::kWarps;
       piece < i64(p.sums.rows) * HomeSum::kPerRow; piece += Team::grid_warps()) {
    const int token = u64(piece) / HomeSum::kPerRow;
    HomeSum sum(u64(piece) % HomeSum::kPerRow);
    sum.add_replies<true>(reply_to(p, shared, token, token < tokens).row, 1.0f);
    p.sums.finish(sum, token);
  }
  confirm_reads<Team>(call);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine_direct(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int warp = Block::warp();
  if (LastWarp::has_warp(warp)) Call::prefetch(p.self);
  ptx::await_previous_kernel();
  if (p.step.only_sends()) ptx::admit_next_kernel();

  Call call{p.self, p.step, shared.call, kCombine};
  call.begin(Block{}, warp, p.signature, [&] {
    if (LastWarp::has_warp(warp)) shared.counts.load(p.self, p.handle, p.sums.rows);
  });

  as_team<Announcers>(warp, shared.announce, p.step.sent, [&](auto& own) { offer(p, call, own); });
  as_team<Receivers>(warp, shared.receive, p.step.received,
                     [&](auto& own) { gather<Receivers>(p, call, own, shared.counts.own); });
}
