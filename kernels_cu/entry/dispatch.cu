// A dispatch, or the part of one that its Step names.

#include "format/fp8.cuh"
#include "format/verbatim.cuh"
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

using Codec = Select<given::kCasts, CastToFp8<given::kCastPieces>,
                     Verbatim<RowCopy<Senders, kPayloadBytes>>>::Type;
using Send = SendTokens<Senders, Codec>;
using Relay = RelayTokens<Relays>;
using Receive = ReceiveTokens<Receivers>;

struct Shared {
  SharedIfAny<Senders, Send::Shared> send;
  SharedIfAny<Relays, Relay::Shared> relay;
  SharedIfAny<Receivers, Receive::Shared> receive;
  Peers peers;
};

extern "C" __global__ void __launch_bounds__(kThreads, given::kBlocksPerSm)
    dispatch(const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  Call::prefetch(p.self);
  as_team<Senders>(shared.send, p.step.sent, [&](auto& own) { Send::prepare(own, p.tokens); });
  ptx::await_previous_kernel();
  if (!kDirect && !p.step.received.runs() && !p.step.relayed.runs()) ptx::admit_next_kernel();

  const Call call(p.self, p.step, shared.peers, kDispatch, p.signature);
  as_team<Senders>(shared.send, p.step.sent, [&](auto& own) { Send::mark(own, p.self, p.tokens); });
  call.begin();

  as_team<Senders>(shared.send, p.step.sent, [&](auto& own) {
    Send(call, own, p.tokens, p.targets, p.handle).run(p.signature.dispatch);
  });
  as_team<Relays>(shared.relay, p.step.relayed, [&](auto& own) { Relay(call, own).run(); });
  as_team<Receivers>(shared.receive, p.step.received, [&](auto& own) {
    finish_earlier_puts<Receivers>(call);
    Receive(call, own, p.out, p.handle).run(p.zeroes_unused);
  });
}
