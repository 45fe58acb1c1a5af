// The only way in which a kernel waits for a peer. Every wait is bounded.
#pragma once

#include "protocol/losses.cuh"

// How a wait ends, besides with a Loss. One that is about an End's client has kOfClient added.
constexpr int kHasCome = 0;
constexpr int kNotYet = -1;
constexpr int kOfClient = 8;

// One thread waits for one word at this rank's end of a link.
struct Wait {
  const Call& call;
  const End& end;
  u64 seen = 0;
  u64 waited_ns = 0;

  // Whether the word came to be `wanted`, but for the `ignored` bits. If not, the link is given up.
  __device__ bool until(u64* word, u64 wanted, u64 ignored = 0) {
    return conclude(watch(word, wanted, ignored));
  }

  // For the header of this call, which a peer sends in every call, tokens or not.
  __device__ bool until_header() {
    Notices& notices = end.is_rdma() ? end.here->rdma : end.here->p2p;
    const int abort = notice_from(call, end.peer, &Notices::abort);
    int verdict = watch(&notices.header[call.half()], call.header_word(), 0xfffffffe);
    if (verdict == kHasCome && seen != call.header_word()) verdict = kOtherCall;
    if (abort && !call.peers.is_lost[end.peer]) verdict = abort;
    return conclude(kMasks ? agreed(verdict, &notices.header[call.half()]) : verdict);
  }

  // For a link that needs no wait just now.
  __device__ bool is_open() { return conclude(known_loss()); }

 private:
  // A wait longer than this is no longer about latency, and can afford to ask the host.
  static constexpr u64 kLatencyNs = 2'000'000;
  static constexpr u32 kNapNs = 20'000;

  __device__ u64 look_at(u64* word) const {
    return end.is_rdma() ? rdma::look_at(word) : ptx::load_acquire_system(word);
  }

  __device__ int known_loss() const {
    const volatile int* is_lost = call.peers.is_lost;
    if (is_lost[end.peer]) return kCutOff;
    return kForwards && is_lost[end.client] ? kCutOff + kOfClient : kHasCome;
  }

  __device__ int watch(u64* word, u64 wanted, u64 ignored) {
    if (const int loss = known_loss()) return loss;
    u64 start = 0;
    u64 deadline = 0;
    // A peer is given up only after a look that followed the reason to do so.
    int if_absent = kNotYet;
#pragma unroll 1
    for (u32 looks = 0;; looks += looks < ptx::kQuickLooks) {
      seen = look_at(word);
      if (((seen ^ wanted) & ~ignored) == 0) break;
      if (if_absent != kNotYet) return if_absent;
      const u64 now = ptx::nanoseconds();
      if (looks == 0) start = now;
      waited_ns = now - start;
      if (looks < ptx::kQuickLooks) continue;
      if_absent = why_in_vain(deadline);
      if (if_absent == kNotYet) ptx::sleep(waited_ns > kLatencyNs ? kNapNs : 0);
    }
    if (end.is_rdma()) rdma::acquire(word, seen);
    return kHasCome;
  }

  __device__ int why_in_vain(u64& deadline) const {
    if (const int loss = loss_of(end.peer)) return loss;
    if (const int loss = end.client == end.peer ? 0 : loss_of(end.client)) return loss + kOfClient;
    if (waited_ns > kLatencyNs && end.peer != call.self.rank) {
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

  // With masks no error would tell that blocks disagree on who is there, so the first one decides.
  __device__ int agreed(int verdict, u64* header) const {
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
      const u64 word = look_at(header);
      if (end.is_rdma()) rdma::acquire(header, word);
    }
    return first & kTagMask;
  }

  __device__ bool conclude(int verdict) const {
    if (verdict == kHasCome) return true;
    // Only its relay speaks for a node in a combine, and any rank there can have delayed it.
    const bool blames_node = kForwards && call.phase == kCombine && end.is_rdma() &&
                             end.here == call.link_here(end.peer);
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
    return false;
  }
};
