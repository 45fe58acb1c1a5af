// A dispatch, or the part of one that its Step names. Each team of a block runs one stage:
//
// announce_tokens.cuh: the announcers send each rank a header of counts.
// send_tokens.cuh: the senders write tokens to their slots at the peers.
// relay_tokens.cuh: the relays hand on tokens from other nodes, if those are forwarded.
// map_rows.cuh: the mappers turn the headers that come into the result's layout.
// receive_tokens.cuh: the receivers copy the slots to their rows, and fill in the handle.

#include "format/cast.cuh"
#include "format/verbatim.cuh"
#include "protocol/epochs.cuh"
#include "stages/announce_tokens.cuh"
#include "stages/receive_tokens.cuh"
#include "stages/relay_tokens.cuh"
#include "stages/send_tokens.cuh"

struct Params {
  Endpoint self;
  Step step;
  Signature signature;
  Tokens tokens;
  Targets targets;
  Result out;
  Handle handle;
  Totals totals;
  Counted* counted;  // Null unless the host waits for the counts, to size the result.
  int zeroing;       // A Zeroing.
};

using Fp8 = Fp8Block<given::kPowerOfTwoScales>;
using Format =
    Select<given::kIsNvfp4, Nvfp4Block, Select<given::kIsMxfp8, MxBlock<32>, Fp8>::Type>::Type;
using Codec = Select<given::kCasts, Cast<Format, given::kCastPieces, kTopK>,
                     Verbatim<RowCopy<Senders, kPayloadBytes>>>::Type;
using Send = SendTokens<Senders, Codec>;
using Relay = RelayTokens<Relays>;
using Receive = ReceiveTokens<Receivers>;

struct Shared {
  SharedIfAny<Senders, Send::Shared> send;
  SharedIfAny<Relays, Relay::Shared> relay;
  SharedIfAny<Receivers, Receive::Shared> receive;
  SharedIfAny<Announcers, AnnouncerShared<Announcers, HomeEnds>> announce;
  CallShared call;
  Tally tally;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const int warp = Block::warp();
  Numbering numbering{p.tokens.routing, p.handle, shared.tally, p.tokens.are_numbered != 0};
  const bool sends = Senders::kThreads > 0 && p.step.sent.runs();
  if (LastWarp::has_warp(warp)) Call::prefetch(p.self);
  if (sends) numbering.prepare(warp);

  Call call{p.self, p.step, shared.call, kDispatch};
  // Every warp calls this once: it waits for the previous kernel, and learns the call's number
  // behind a barrier of the block. What a team does earlier overlaps the previous kernel, and what
  // start_loads() asks for is in flight during the barrier.
  const auto begin = [&](auto team, auto start_loads) {
    ptx::await_previous_kernel();
    start_loads();
    if (!kDirect && p.step.only_sends()) ptx::admit_next_kernel();
    const auto mark = [&] {
      if (sends) numbering.mark<AllButFirstWarp>(p.self);
    };
    call.begin(team, warp, p.signature, mark);
    begin_epoch_if_new(call, team, warp);
  };
  const auto send = [&](auto& own) { Send(call, own, p.tokens, p.targets, numbering).run(begin); };
  const auto announce = [&](auto& own) {
    const auto headers = header_jobs<Announcers>(p.step, p.step.sent, HomeEnds{call}.size());
    begin(Announcers{}, [] {});
    announce_tokens(call, headers, own, numbering, p.tokens.counts, p.signature.dispatch);
  };
  const auto map = [&](auto& own) {
    MapRows<Mappers>{call, own.sources, p.out, p.handle, p.totals, p.counted}.run(begin, p.zeroing);
  };
  const auto receive = [&](auto& own) {
    Receive(call, own, p.out, p.handle).run(begin, p.tokens.routing.ids.rows);
  };
  if (as_team<Senders>(warp, shared.send, p.step.sent, send)) return;
  if (as_team<Announcers>(warp, shared.announce, p.step.sent, announce)) return;
  if (as_team<Receivers>(warp, shared.receive, p.step.received, receive)) return;
  if (as_team<Mappers>(warp, shared.receive, p.step.received, map)) return;
  // The relays are left, and warps with no part in this launch, which still must meet the barrier.
  begin(Block{}, [] {});
  as_team<Relays>(warp, shared.relay, p.step.relayed, [&](auto& own) { Relay(call, own).run(); });
}
