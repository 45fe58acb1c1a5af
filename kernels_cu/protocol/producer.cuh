// The writing end of links: headers, room in the ring, flags and puts.
//
// A job is `open`, then stores to the cells' slots, then `publish`. The whole team calls each.
#pragma once

#include "arch/tma.cuh"
#include "protocol/batch.cuh"
#include "protocol/jobs.cuh"
#include "protocol/waits.cuh"

// The shared memory of Producer::announce.
template <class Team, class Ends>
struct AnnouncerShared {
  using Links = Batch<Team, Ends::kMost, 1>;
  typename Links::Cells cells;
  u32 claimed;
};

// Writes to the links that `Ends` names, in mailboxes laid out as `Slots`.
template <class Team, class Slots, class Ends, bool kUsesTma>
struct Producer {
  static_assert(Ends::kOutboxes * Slots::kOutboxBytes <= kOutboxesBytes);

  const Call& call;
  Ends ends;

  // Sends the headers. A warp calls write(link, header) for each.
  template <class Write>
  __device__ void announce(const Jobs<Team>& jobs, u32 WorkCounters::* counter,
                           AnnouncerShared<Team, Ends>& shared, Write write) const {
    jobs.for_each(call, counter, shared.claimed, [&](const Job& job) {
      const typename AnnouncerShared<Team, Ends>::Links links{{0, 1}, job.share, shared.cells};
#pragma unroll 1
      for (int link = links.links.begin + Team::warp(); link < links.links.end;
           link += Team::kWarps) {
        const End end = ends[link];
        if (lanes_where(lane_id() == 0 && is_open(end))) write(link, mailbox_for(end));
      }
      Team::sync();
      links.for_each_cell([&](Cell&, int, int link) {
        const End end = ends[link];
        if (!is_counted(end, 0) && is_open(end)) raise_header(link);
      });
      if constexpr (kCountsWaves) count_toward_wave(links, 0, [](int) { return 1; });
    });
  }

  // describe(token, link) gives a cell its tag. This gives it its slot, once that is free. A
  // barrier of the team must follow.
  template <class Batch, class Describe>
  __device__ void reserve(const Batch& batch, Describe describe) const {
    batch.for_each_cell([&](Cell& cell, int token, int link) {
      const int tokens = ends.tokens_on(link);
      Cell own{nullptr, kNoToken};
      if (token < tokens) {
        const End end = ends[link];
        own = describe(token, link);
        if (!await_room(end, token, tokens)) {
          own.tag = kMissed;
        } else if (end.is_rdma()) {
          own.slot = pack(end, token, own);
        } else if (own.tag > 0) {
          own.slot = mailbox_for(end) + Slots::offset_of(call.slot_of(token, tokens));
        }
      }
      cell = own;
    });
  }

  template <class Batch, class Describe>
  __device__ void open(const Batch& batch, Describe describe) const {
    reserve(batch, describe);
    Team::sync();
  }

  // Every token raises its flag on every link, so a consumer never has to know what to expect.
  template <class Batch>
  __device__ void publish(const Batch& batch) const {
    struct Flag {
      u64* word = nullptr;
      u64 value = 0;
    };
    const auto flag_of = [&](const Cell& cell, int token, int link) -> Flag {
      if (cell.tag < 0) return {};
      const End end = ends[link];
      if (end.is_rdma()) return {};
      return {&end.there->flags[call.half()][call.slot_of(token, ends.tokens_on(link))].word,
              call.stamp(token << kTagBits | cell.tag)};
    };
    // The barrier passes all warps' stores on to the threads that release them.
    batch.for_each_cell_after_sync(flag_of, [](const Flag& flag) {
      if (flag.word) ptx::store_release_system(flag.word, flag.value);
    });
    if constexpr (kCountsWaves) {
      Team::sync();
      const Run tokens = batch.tokens;
      const auto packed = [&](int link) {
        return min(tokens.end, ends.tokens_on(link)) - tokens.begin;
      };
      count_toward_wave(Batch{{0, 1}, batch.links, batch.cells}, tokens.begin / kWaveTokens,
                        packed);
    }
  }

 private:
  __device__ bool is_open(const End& end) const {
    return (!kForwards || end.here) && Wait{call, end}.is_open();
  }

  __device__ char* mailbox_for(const End& end) const {
    if (!end.is_rdma()) return mailbox_of(end.there, call.half());
    return call.own_buffer() + kOutboxesOffset + end.outbox * Slots::kOutboxBytes;
  }

  __device__ void raise_header(int link) const {
    u64* word = &ends[link].there->p2p.header[call.half()];
    ptx::store_release_system(word, call.header_word(ends.tokens_on(link)));
  }

  // The first turn in each slot needs no credit: docs/protocol.md says why.
  __device__ bool await_room(const End& end, int token, int tokens) const {
    Wait wait{call, end};
    if (!call.needs_credit(token, tokens)) return wait.is_open();
    const int wave = token / kWaveTokens;
    u64* credit = end.is_rdma() ? &end.here->wave_credits[wave % 2]
                                : &end.here->credits[call.slot_of(token, tokens)];
    const int earlier = end.is_rdma() ? wave - 2 : token - call.step.ring;
    if (!wait.until({credit, call.stamp(earlier)})) return false;
    if constexpr (kUsesTma) ptx::fence_bulk_copies();
    return true;
  }

  // Takes the next rows of the token's wave, and enters them in the wave's index.
  __device__ char* pack(const End& end, int token, const Cell& cell) const {
    const int wave = token / kWaveTokens;
    char* packed = mailbox_for(end) + Slots::offset_of_wave(wave);
    const u32 row = cell.tag > 0 ? atomicAdd(&end.here->rows_packed[wave % 2], u32(cell.rows)) : 0;
    reinterpret_cast<u32*>(packed)[token % kWaveTokens] = row << kTagBits | cell.tag;
    return cell.tag > 0 ? packed + Slots::kIndexBytes + i64(row) * Slots::kUnitBytes : nullptr;
  }

  __device__ static bool is_counted(const End& end, int wave) {
    return end.is_rdma() || (kMasks && wave == 0);
  }

  // Whichever team completes a link's wave sends it off. The header counts as a token of wave 0.
  template <class Batch, class Packed>
  __device__ void count_toward_wave(const Batch& links, int wave, Packed packed) const {
    links.for_each_cell([&](Cell& cell, int, int link) {
      const End end = ends[link];
      const int tokens = packed(link);
      cell.tag = 0;
      if (tokens <= 0 || !is_counted(end, wave) || !is_open(end)) return;
      const int all = Run{0, ends.tokens_on(link)}.part(wave, kWaveTokens).size() + (wave == 0);
      u32* count = &end.here->tokens_packed[wave % 2];
      // Releases this team's stores to the last one, and there acquires those of all others.
      if (ptx::add_acquire_release(count, tokens) + tokens != all) return;
      *count = 0;
      if (!end.is_rdma()) return raise_header(link);
      cell.note = atomicExch(&end.here->rows_packed[wave % 2], 0u);
      // A relay that has missed a share of a sum has lost the sum's home by now.
      cell.tag = !has_lost(call, end.peer);
    });
    if constexpr (kHasNetwork) {
      Team::sync();
      bool has_put = false;
      links.template for_each_slot<1>([&](const Cell& cell, int, int link, int) {
        put_wave(ends[link], wave, cell.note, ends.tokens_on(link));
        has_put = true;
      });
      // The next call packs into the same outboxes, so these puts must end within this call. A
      // launch that does not receive leaves that to finish_earlier_puts.
      if (has_put && call.step.received.runs()) rdma::quiet();
      Team::sync();
    }
  }

  // The whole warp calls this.
  __device__ void put_wave(const End& end, int wave, int rows, int tokens) const {
    const i64 first = wave == 0 && call.phase == kDispatch ? 0 : Slots::offset_of_wave(wave);
    const i64 bytes =
        Slots::offset_of_wave(wave) + Slots::kIndexBytes + i64(rows) * Slots::kUnitBytes - first;
    __threadfence_system();
    rdma::put(mailbox_of(end.there, call.half()) + first, mailbox_for(end) + first, bytes,
              end.peer);
    // Before the signal, so that the wave's credit also says that its outbox is free.
    if ((wave + 2) * kWaveTokens < tokens) rdma::quiet();
    // Orders all lanes' share of the put before the one lane's fence.
    __syncwarp();
    if (lane_id() == 0) {
      u64* signal = wave == 0 ? &end.there->rdma.header[call.half()]
                              : &end.there->wave_signals[call.half()][wave % 2];
      rdma::signal(signal, wave == 0 ? call.header_word(tokens) : call.stamp(wave), end.peer);
      Traffic& traffic = call.state().traffic;
      atomicAdd(&traffic.puts, 1ull);
      atomicAdd(&traffic.bytes, u64(bytes));
      atomicAdd(&traffic.signals, 1ull);
    }
    __syncwarp();
  }
};

// In a call of several launches, one warp of a later launch awaits the puts of the earlier ones.
template <class Team>
__device__ inline void finish_earlier_puts(const Call& call) {
  if (kHasNetwork && !call.step.opens && Team::spare_warp() == 0) rdma::quiet();
}
