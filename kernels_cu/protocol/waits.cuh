// The only way in which a kernel waits for a peer. Every wait is bounded.
#pragma once

#include "protocol/losses.cuh"

// How a wait ends, besides with a Loss. One that is about an End's client has kOfClient added.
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
};

struct Outcome {
  int verdict;
  u64 seen = 0;
};

// A wait that is no longer about latency, and asks between its looks whether it is in vain.
struct LongWait {
  const Call& call;
  const End& end;

  __device__ Outcome until(const Awaited& awaited) {
    const u64 start = ptx::nanoseconds();
    // A peer is given up only after a look that followed the reason to do so.
    int if_absent = kNotYet;
#pragma unroll 1
    while (true) {
      if (const u64 seen = awaited.look(end); awaited.is(seen)) return {kHasCome, seen};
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
    return has_lost(call, rank) ? kCutOff : notice_from(call, rank, &Notices::abort);
  }

  // In timeouts. A peer that is spending its own on a third rank must not be lost along with that
  // one, and a relay may be spending two. This rank's other teams only wait for others in turn.
  __device__ u64 patience() const {
    if (end.peer == call.self.rank) return 8;
    return !is_held_up(call, end.peer) ? 1 : end.client == end.peer ? 2 : 3;
  }
};

// These two are not inlined, which keeps them out of the instruction cache of a healthy call.
static __device__ __noinline__ Outcome wait_long(Call call, End end, Awaited awaited) {
  return LongWait{call, end}.until(awaited);
}

static __device__ __noinline__ void give_up(Call call, End end, int verdict) {
  // Only its relay speaks for a node in a combine, and any rank there can have delayed it.
  const bool blames_node =
      kForwards && call.phase == kCombine && end.is_rdma() && end.here == call.link_here(end.peer);
  const int culprit = verdict > kOfClient ? end.client : end.peer;
  const Run blamed = blames_node ? ranks_beside(culprit) : Run{culprit, culprit + 1};
  // Without the peer, the client's tokens and sums have no way either.
  const int count = blamed.size() + (kForwards && culprit != end.client);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const bool is_blamed = i < blamed.size();
    lose(call, is_blamed ? blamed.begin + i : end.client,
         is_blamed ? verdict % kOfClient : kCutOff);
  }
}

// One thread waits at this rank's end of a link. If it does so in vain, the link is given up.
struct Wait {
  const Call& call;
  const End& end;
  u64 seen = 0;
  u64 waited_ns = 0;  // For a header.

  __device__ bool until(const Awaited& awaited) { return conclude(watch<false>(awaited)); }

  // For the header of this call, which a peer sends in every call, tokens or not.
  __device__ bool until_header() {
    Notices& notices = end.is_rdma() ? end.here->rdma : end.here->p2p;
    const Awaited header{&notices.header[call.half()], call.header_word(0),
                         0xffffffffu ^ 1 << kTokenBits};
    const int abort = notice_from(call, end.peer, &Notices::abort);
    int verdict = watch<true>(header);
    if (verdict == kHasCome && (seen & ~u64(kManyTokens)) != header.wanted) verdict = kOtherCall;
    if (abort && !call.shared.is_lost[end.peer]) verdict = abort;
    return conclude(kMasks ? agreed(verdict, header) : verdict);
  }

  // For a link that needs no wait just now.
  __device__ bool is_open() { return conclude(known_loss()); }

 private:
  __device__ int known_loss() const {
    const volatile int* is_lost = call.shared.is_lost;
    if (is_lost[end.peer]) return kCutOff;
    return kForwards && is_lost[end.client] ? kCutOff + kOfClient : kHasCome;
  }

  template <bool kKeepsTime>
  __device__ int watch(const Awaited& awaited) {
    if (const int loss = known_loss()) return loss;
    Outcome outcome{kHasCome, awaited.look(end)};
    if (!awaited.is(outcome.seen)) {
      const u64 start = kKeepsTime ? ptx::nanoseconds() : 0;
#pragma unroll 1
      for (int looks = 1; looks < ptx::kQuickLooks && !awaited.is(outcome.seen); ++looks) {
        outcome.seen = awaited.look(end);
      }
      if (!awaited.is(outcome.seen)) outcome = wait_long(call, end, awaited);
      if (kKeepsTime) waited_ns = ptx::nanoseconds() - start;
    }
    seen = outcome.seen;
    if (outcome.verdict == kHasCome && end.is_rdma()) rdma::acquire(awaited.word, seen);
    return outcome.verdict;
  }

  // With masks no error would tell that blocks disagree on who is there, so the first one decides.
  __device__ int agreed(int verdict, const Awaited& header) {
    u64* shared = &call.state().verdicts[end.peer];
    u64 first = ptx::load_relaxed_system(shared);
    if ((first & ~u64(kTagMask)) != call.stamp(0)) {
      const u64 earlier = first;
      first = atomicCAS(shared, earlier, call.stamp(verdict));
      if (first == earlier) return verdict;
    }
    if (verdict != kHasCome && (first & kTagMask) == kHasCome) {
      // Another block has seen the header, so it is there for this one to acquire.
      __threadfence_system();
      seen = header.look(end);
      if (end.is_rdma()) rdma::acquire(header.word, seen);
    }
    return first & kTagMask;
  }

  __device__ bool conclude(int verdict) const {
    if (verdict != kHasCome) give_up(call, end, verdict);
    return verdict == kHasCome;
  }
};
