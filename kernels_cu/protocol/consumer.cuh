// The reading end of links: headers, flags, signals and credits.
//
// A job is `open`, then loads from the cells' slots, then `release`. The whole team calls each.
#pragma once

#include "arch/tma.cuh"
#include "protocol/batch.cuh"
#include "protocol/jobs.cuh"
#include "protocol/waits.cuh"

// A kernel that only receives looks for headers and flags before it knows the call's number. No
// such kernel is built for several nodes, so link n is then rank n's.
constexpr bool kLooksEarly = Announcers::kThreads == 0;
static_assert(!kLooksEarly || !kHasNetwork);

// A guess at the call's half. It may precede await_previous_kernel, since the call's first launch
// has most often stored the number by then.
__device__ inline int likely_half(const Call& call) {
  return kLooksEarly ? ptx::load_relaxed_system(&call.state().call) & 1 : 0;
}

// Reads from the links that `Ends` names, in mailboxes laid out as `Slots`.
template <class Team, class Slots, class Ends, bool kUsesTma>
struct Consumer {
  const Call& call;
  Ends ends;
  bool* has_come;  // For each link, whether its header has. In shared memory.
  EarlyLook early_header = {};
  u64 early_flag = 0;

  // Comes first. Only one team of a launch `keeps_time`, for the statistics. The thread that has
  // waited on a link calls note(link, the header's word or 0).
  template <class Note>
  __device__ void await_headers(bool keeps_time, Note note) const {
    for_each_step<Ends::kMost, Team::kThreads>(first_header(), ends.size(), [&](int link) {
      const End end = ends[link];
      const bool is_timed = keeps_time && blockIdx.x == gridDim.x - 1;
      const u64 start = is_timed ? ptx::nanoseconds() : 0;
      Wait wait{call, end};
      const u64 word = !kForwards || end.here ? wait.until_header(early_header) : 0;
      has_come[link] = word != 0;
      note(link, word);
      if (is_timed && wait.looks > 0) {
        atomicAdd(&call.statistics().wait_ns[call.phase][end.client], ptx::nanoseconds() - start);
      }
    });
    // Passes what those threads acquired on to the team.
    Team::sync();
  }

  __device__ void await_headers(bool keeps_time) const {
    await_headers(keeps_time, [](int, u64) {});
  }

  // For a dispatch, whose headers start with their count of tokens.
  __device__ void await_counts(bool keeps_time, int* tokens_from, int most_tokens) const {
    await_headers(keeps_time, [&](int link, u64 word) {
      const int tokens = word & kManyTokens;
      const bool are_many = kMaxTokens >= kManyTokens && tokens == kManyTokens;
      tokens_from[link] = clamp(are_many ? header_field(link, 0) : tokens, 0, most_tokens);
    });
  }

  // These two run while Call::begin loads the number, and look in the `likely_half`. In a launch
  // that only receives, headers and flags have often come already, and so cost no round trip of
  // their own. Neither waits: a word counts only if it turns out to have this call's number.
  __device__ void look_at_headers(int half) {
    const int link = first_header();
    if (!kLooksEarly || Ends::kMost > Team::kThreads || link >= ends.size()) return;
    const Link* here = call.link_here(link);
    early_header.abort = ptx::load_relaxed_system(&here->p2p.abort);
    early_header.word = ptx::load_acquire_system(&here->p2p.header[half]);
  }

  template <class Batch>
  __device__ void look_at_flags(int half, const Batch& first) {
    if (!kLooksEarly || Batch::kCells > Team::kThreads) return;
    first.for_each_cell([&](Cell&, int token, int link) {
      if (token < kWindow)
        early_flag = ptx::load_acquire_system(&call.link_here(link)->flags[half][token].word);
    });
  }

  // Only for a header that has come.
  __device__ const char* header_on(int link) const {
    return mailbox_of(ends[link].here, call.half());
  }

  // The header's int number `index`, or 0 if the header has not come. It loads in either case, so
  // that several loads are in flight together.
  __device__ int header_field(int link, int index) const {
    if (kForwards && !ends[link].here) return 0;
    const int field = ptx::load_early(reinterpret_cast<const int*>(header_on(link)) + index);
    return has_come[link] ? field : 0;
  }

  // amend(cell, token, link) may change a cell before the team sees it.
  template <class Batch, class Amend>
  __device__ void open(const Batch& batch, Amend amend) const {
    batch.for_each_cell([&](Cell& cell, int token, int link) {
      const int tokens = ends.tokens_on(link);
      Cell own{nullptr, kNoToken};
      if (token < tokens && has_come[link]) own = await_token(ends[link], token, tokens);
      if (kUsesTma && own.slot) ptx::fence_bulk_copies();
      amend(own, token, link);
      cell = own;
    });
    Team::sync();
  }

  template <class Batch>
  __device__ void open(const Batch& batch) const {
    open(batch, [](Cell&, int, int) {});
  }

  // Gives a credit for each slot that will hold another token in this call.
  template <class Batch>
  __device__ void release(const Batch& batch, bool is_long) const {
    if (!is_long) return;
    // Orders all warps' loads before the credits.
    Team::sync();
    batch.for_each_cell([&](const Cell& cell, int token, int link) {
      const int tokens = ends.tokens_on(link);
      if (cell.tag < 0 || !call.is_long(tokens)) return;
      const End end = ends[link];
      if (end.is_rdma()) {
        if (token == batch.tokens.begin) count_toward_credit(end, batch.tokens, tokens);
      } else if (call.earns_credit(token, tokens)) {
        u64* credit = &end.there->credits[call.slot_of(token, tokens)];
        ptx::store_release_system(credit, call.stamp(token));
      }
    });
  }

 private:
  // The first link whose header this thread awaits. They are dealt from the team's second warp on:
  // the first has flags to look at, and the last may be in count_block.
  __device__ static int first_header() {
    return u32(Team::thread() + Team::kThreads - kLanes) % Team::kThreads;
  }

  // Tags and rows come from a peer, so they are clamped to what a mailbox can hold.
  __device__ Cell await_token(const End& end, int token, int tokens) const {
    Wait wait{call, end};
    char* mailbox = mailbox_of(end.here, call.half());
    const int wave = token / kWaveTokens;
    const int slot = call.slot_of(token, tokens);
    if (!end.is_rdma()) {
      const Awaited flag{&end.here->flags[call.half()][slot].word, call.stamp(token << kTagBits),
                         kTagMask};
      char* place = mailbox + Slots::offset_of(slot);
      const u64 seen = flag.is(early_flag) ? early_flag : wait.until(flag);
      return seen ? filled(place, seen) : Cell{nullptr, kMissed};
    }
    u64* signal = &end.here->wave_signals[call.half()][wave % 2];
    if (wave > 0 && !wait.until({signal, call.stamp(wave)})) return {nullptr, kMissed};
    char* packed = mailbox + Slots::offset_of_wave(wave);
    const u32 entry = reinterpret_cast<const u32*>(packed)[token % kWaveTokens];
    const u32 row = min(entry >> kTagBits, u32(kWaveTokens - 1) * Slots::kMostUnits);
    return filled(packed + Slots::kIndexBytes + i64(row) * Slots::kUnitBytes, entry);
  }

  __device__ static Cell filled(char* slot, u32 word) {
    const short tag = min(int(word & kTagMask), kTopK);
    return {tag > 0 ? slot : nullptr, tag};
  }

  // Whichever team reads the last of a wave gives its credit.
  __device__ void count_toward_credit(const End& end, Run read, int tokens) const {
    const int wave = read.begin / kWaveTokens;
    if ((wave + 2) * kWaveTokens >= tokens) return;
    u32* count = &end.here->tokens_read[wave % 2];
    if (ptx::add_acquire_release(count, read.size()) + read.size() != kWaveTokens) return;
    *count = 0;
    __threadfence_system();
    rdma::signal(&end.there->wave_credits[wave % 2], call.stamp(wave), end.peer);
    atomicAdd(&call.state().traffic.signals, 1ull);
  }
};
