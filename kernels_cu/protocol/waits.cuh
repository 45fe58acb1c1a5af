// The only way in which a kernel waits for a peer. Every wait is bounded.
#pragma once

#include "protocol/losses.cuh"

// A wait's verdict is one of the first two, or a Loss. kOfClient is added to a Loss that is the
// End's client's, and not its peer's.
constexpr int kHasCome = 0;
constexpr int kNotYet = -1;
constexpr int kOfClient = 8;

// One word at this rank's end of a link, and the value that it is to have but for some bits.
struct Awaited {
  u64* word;
  u64 wanted;
  u64 ignored = 0;

  __device__ bool is(u64 value) const { return ((value ^ wanted) & ~ignored) == 0; }
  __device__ u64 look(const End& end) const {
    return end.is_rdma() ? rdma::look_at(word) : ptx::load_acquire_system(word);
  }
  // Follows the look that has seen it.
  __device__ u64 acquire(const End& end, u64 seen) const {
    if (end.is_rdma()) rdma::acquire(word, seen);
    return seen;
  }
};

struct Outcome {
  int verdict;
  u64 seen = 0;
};

// What this block knows already: kHasCome if nothing speaks against the link.
__device__ inline int known_loss(const Call& call, const End& end) {
  const volatile int* is_lost = call.shared.is_lost;
  if (is_lost[end.peer]) return kCutOff;
  return kForwards && is_lost[end.client] ? kCutOff + kOfClient : kHasCome;
}

// The slow path, after Wait's quick looks have failed. Between looks it checks for aborts, the
// host's cancel and the timeout.
struct LongWait {
  const Call& call;
  const End& end;

  __device__ Outcome until(const Awaited& awaited) {
    if (const int loss = known_loss(call, end)) return {loss};
    const u64 start = ptx::nanoseconds();
    // A peer is given up only after a look that followed the reason to do so.
    int if_absent = kNotYet;
#pragma unroll 1
    while (true) {
      if (const u64 seen = awaited.look(end); awaited.is(seen))
        return {kHasCome, awaited.acquire(end, seen)};
      if (if_absent != kNotYet) return {if_absent};
      waited_ns = ptx::nanoseconds() - start;
      if_absent = why_in_vain();
      if (if_absent == kNotYet) ptx::sleep(waited_ns > kAskHostNs ? kNapNs : 0);
    }
  }

  u64 waited_ns = 0;
  u64 deadline = 0;

 private:
  static constexpr u64 kAskHostNs = 2'000'000;
  static constexpr u32 kNapNs = 20'000;

  __device__ int why_in_vain() {
    if (const int loss = loss_of(end.peer)) return loss;
    if (const int loss = end.client == end.peer ? 0 : loss_of(end.client)) return loss + kOfClient;
    if (waited_ns > kAskHostNs && end.peer != call.self.rank) {
      if (call.status().lost[end.peer] == kNamed) return kNamed;
      if (call.status().cancelled) return kTimedOut;
    }
    const u64 timeout = call.self.timeout_ns;
    if (waited_ns <= timeout / 2) return kNotYet;
    if (deadline == 0) report_held_up(call);
    deadline = max(deadline, min(waited_ns + timeout / 2, patience() * timeout));
    return waited_ns > deadline ? kTimedOut : kNotYet;
  }

  __device__ int loss_of(int rank) const {
    if (has_lost(call, rank)) return kCutOff;
    const u64 word = notice_from(call, rank, &Notices::abort);
    return is_of_later_epoch(call, word) ? kCutOff : loss_in(call, word);
  }

  // How many timeouts this wait may last. A peer that is itself waiting for a third rank must not
  // be lost along with that one, so it gets one more, and a relay two. A wait for this rank's own
  // teams has to outlast theirs for any peer.
  __device__ u64 patience() const {
    if (end.peer == call.self.rank) return 8;
    return !is_held_up(call, end.peer) ? 1 : end.client == end.peer ? 2 : 3;
  }
};

// Not inlined, like wait_long and judge_header, which keeps it out of the instruction cache of a
// healthy call.
static __device__ __noinline__ void give_up(Call call, End end, int verdict) {
  // Only its relay speaks for a node in a combine, and any rank there can have delayed it.
  const bool blames_node =
      kForwards && call.phase == kCombine && end.is_rdma() && end.here == call.link_here(end.peer);
  const int culprit = verdict > kOfClient ? end.client : end.peer;
  const Run blamed = blames_node ? ranks_on_node_of(culprit) : Run{culprit, culprit + 1};
  // Without the peer, the client's tokens and sums have no way either.
  const int count = blamed.size() + (kForwards && culprit != end.client);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const bool is_blamed = i < blamed.size();
    lose(call, is_blamed ? blamed.begin + i : end.client,
         is_blamed ? verdict % kOfClient : kCutOff);
  }
}

// The word that came, or else 0, with the link given up.
__device__ inline u64 conclude(const Call& call, const End& end, const Outcome& outcome) {
  if (outcome.verdict == kHasCome) return outcome.seen;
  give_up(call, end, outcome.verdict);
  return 0;
}

// The word of this call's header, of whatever signature and count.
__device__ inline Awaited any_header(const Call& call, const End& end) {
  Notices& notices = end.is_rdma() ? end.here->rdma : end.here->p2p;
  return {&notices.header[call.half()], call.header_word(0), 0xffffffffu ^ 1 << kTokenBits};
}

// With masks no error would tell that blocks disagree on whether a header came, so the first block
// to reach a verdict decides for all.
__device__ inline Outcome agreed(const Call& call, const End& end, const Outcome& own) {
  u64* shared = &call.state().verdicts[end.peer];
  u64 first = ptx::load_relaxed_system(shared);
  if ((first & ~u64(kTagMask)) != call.stamp(0)) {
    const u64 earlier = first;
    first = atomicCAS(shared, earlier, call.stamp(own.verdict));
    if (first == earlier) return own;
  }
  Outcome outcome{int(first & kTagMask), own.seen};
  if (own.verdict != kHasCome && outcome.verdict == kHasCome) {
    // Another block has seen the header, so it is there for this one to acquire.
    __threadfence_system();
    const Awaited header = any_header(call, end);
    outcome.seen = header.acquire(end, header.look(end));
  }
  return outcome;
}

static __device__ __noinline__ u64 wait_long(Call call, End end, Awaited awaited) {
  return conclude(call, end, LongWait{call, end}.until(awaited));
}

// `seen` is the header's word if that has come, and `abort` the peer's flag before the wait.
static __device__ __noinline__ u64 judge_header(Call call, End end, u64 seen, int abort) {
  const Awaited header = any_header(call, end);
  Outcome outcome = seen ? Outcome{kHasCome, seen} : LongWait{call, end}.until(header);
  if (outcome.verdict == kHasCome && (outcome.seen & ~u64(kManyTokens)) != header.wanted)
    outcome.verdict = kOtherCall;
  if (abort && !call.shared.is_lost[end.peer]) outcome.verdict = abort;
  return conclude(call, end, kMasks ? agreed(call, end, outcome) : outcome);
}

// A look at a header's word before the wait for it, and at the peer's abort flag.
struct EarlyLook {
  u64 word = 0;
  int abort = 0;
};

// One thread waits at this rank's end of a link. It gets the word that came, which is never 0. If
// it waits in vain, it gets 0, and the link is given up.
struct Wait {
  const Call& call;
  const End& end;
  int looks = 0;  // Those that found nothing.

  __device__ u64 until(const Awaited& awaited) {
    const u64 seen = watch(awaited);
    return seen ? seen : wait_long(call, end, awaited);
  }

  // For the header of this call, which a peer sends in every call, tokens or not.
  __device__ u64 until_header(const EarlyLook& early) {
    Awaited header = any_header(call, end);
    header.ignored = kManyTokens;
    const bool was_early = header.is(early.word) && !known_loss(call, end);
    const int abort =
        loss_in(call, was_early ? early.abort : notice_from(call, end.peer, &Notices::abort));
    const u64 seen = was_early ? early.word : watch(header);
    return kMasks || !seen || abort ? judge_header(call, end, seen, abort) : seen;
  }

  // For a link that needs no wait just now.
  __device__ bool is_open() const {
    const int loss = known_loss(call, end);
    // The loss of either rank of a relay's link has to be passed on to the other.
    if (kForwards && loss) give_up(call, end, loss);
    return !loss;
  }

 private:
  __device__ u64 watch(const Awaited& awaited) {
    if (known_loss(call, end)) return 0;
#pragma unroll 1
    for (; looks < ptx::kQuickLooks; ++looks) {
      if (const u64 seen = awaited.look(end); awaited.is(seen)) return awaited.acquire(end, seen);
    }
    return 0;
  }
};
