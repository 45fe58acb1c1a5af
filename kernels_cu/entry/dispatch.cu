// A dispatch, or the part of one that its Step names.

#include "format/fp8.cuh"
#include "format/verbatim.cuh"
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
  int zeroes_unused;
};

using Codec = Select<given::kCasts, CastToFp8<given::kCastPieces, kTopK>,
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
  Call::prefetch(p.self);
  const Numbering numbering{p.tokens.routing, p.handle, shared.tally, p.tokens.are_numbered != 0};
  const bool sends = Senders::kThreads > 0 && p.step.sent.runs();
  as_team<Senders>(shared.send, p.step.sent, [&](auto&) { Send::prefetch(p.tokens); });
  if (sends) numbering.prepare();

  Call call{p.self, p.step, shared.call, kDispatch};
  // All that comes before this is hidden behind the previous kernel.
  const auto begin = [&](auto start_loads) {
    ptx::await_previous_kernel();
    if (!kDirect && !p.step.received.runs() && !p.step.relayed.runs()) ptx::admit_next_kernel();
    start_loads();
    call.begin(p.signature, [&] {
      if (sends) numbering.mark(p.self);
    });
  };
  if (sends && Senders::has_this_warp()) {
    return as_team<Senders>(shared.send, p.step.sent, [&](auto& own) {
      Send(call, own, p.tokens, p.targets, numbering).run(begin);
    });
  }
  const auto headers = header_jobs<Announcers>(p.step, p.step.sent, HomeEnds{call}.size());
  // Most often all ranks have as many tokens as this one.
  const auto arrivals = Receive::jobs_for(p.step, p.tokens.routing.ids.rows);
  begin([] {});

  as_team<Announcers>(shared.announce, p.step.sent, [&](auto& own) {
    announce_tokens(call, headers, own, numbering, p.signature.dispatch);
  });
  as_team<Relays>(shared.relay, p.step.relayed, [&](auto& own) { Relay(call, own).run(); });
  as_team<Mappers>(shared.receive, p.step.received, [&](auto& own) {
    MapRows<Mappers>{call, own.sources, p.out, p.handle}.run(p.zeroes_unused);
  });
  as_team<Receivers>(shared.receive, p.step.received, [&](auto& own) {
    finish_earlier_puts<Receivers>(call);
    Receive(call, own, p.out, p.handle).run(arrivals);
  });
}
