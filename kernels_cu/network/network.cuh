// Every put and signal, with the rules of NVSHMEM that they keep. docs/nodes.md lists those.
//
// Addresses at a peer are offsets from State::buffer_of[peer]. Under NVSHMEM that is this rank's
// own buffer, which makes them symmetric addresses. A LocalCluster has no NVSHMEM, and copies
// instead.
#pragma once

#ifdef OVER_NVSHMEM
// NVRTC cannot compile the umbrella headers of the releases that have this one.
#if __has_include(<non_abi/nvshmem_build_options.h>)
#include <non_abi/nvshmem_build_options.h>
// The options come first.
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>
#else
#include <nvshmem.h>
#include <nvshmemx.h>
#endif
#endif

#include "common/piece.cuh"
#include "exchange/flags.cuh"

namespace wire {

#ifdef OVER_NVSHMEM

// The whole warp calls this. It returns before the source is read: see `finish_puts`.
__device__ inline void put(char* to, const char* from, i64 bytes, int peer) {
  nvshmemx_putmem_nbi_warp(to, from, bytes, peer);
}

// Pairs with `acquire`.
__device__ inline void signal(u64* word, u64 value, int peer) {
  // Only a fence keeps a signal from overtaking the puts, and the signal, before it.
  nvshmem_fence();
  nvshmemx_signal_op(reinterpret_cast<uint64_t*>(word), value, NVSHMEM_SIGNAL_SET, peer);
}

// A plain load of a signal is undefined.
__device__ inline u64 look_at(u64* word) {
  return nvshmem_signal_fetch(reinterpret_cast<uint64_t*>(word));
}

// A fetch says nothing about the data. A test that succeeds makes what the NIC wrote visible.
__device__ inline void acquire(u64* word, u64 least) {
  nvshmem_uint64_test(reinterpret_cast<uint64_t*>(word), NVSHMEM_CMP_GE, least);
  // For a transport that puts by plain stores.
  __threadfence_system();
}

// After this, the sources of all earlier puts may be overwritten.
__device__ inline void finish_puts() { nvshmem_quiet(); }

#else

__device__ inline void put(char* to, const char* from, i64 bytes, int) {
  using Stretch = Piece<8 * kLanes * sizeof(Vector), 8>;
  constexpr int kBytes = Stretch::kRowUnits * sizeof(Vector);
  i64 done = 0;
  for (Stretch stretch; done + kBytes <= bytes; done += kBytes) {
    stretch.load(from + done, 0);
    stretch.store(to + done, 0);
  }
  for (done += lane_id(); done < bytes; done += kLanes) to[done] = from[done];
}

__device__ inline void signal(u64* word, u64 value, int) { ptx::store_release_system(word, value); }
__device__ inline u64 look_at(u64* word) { return ptx::load_acquire_system(word); }
__device__ inline void acquire(u64*, u64) {}
__device__ inline void finish_puts() {}

#endif

}  // namespace wire

// A signal is a flag whose last bits say how many of the relay's waves the data so far would fill.
struct Signals : Flags {
  static constexpr u32 kWhole = 15;
  static_assert(kMostWaves < kWhole);

  __device__ u64 value(u32 waves) const { return u64(call) << 32 | signature << 4 | waves; }

  __device__ static u64* signals_in(char* buffer) {
    return reinterpret_cast<u64*>(buffer + kSignalsOffset);
  }

  __device__ u64* signal_in(char* buffer, int source) const {
    return signals_in(buffer) + half() * kRanks + source;
  }

  __device__ void send(int peer, u32 waves) const {
    wire::signal(signal_in(self.state->buffer_of[peer], self.rank), value(waves), peer);
  }

  __device__ void await_waves(char* buffer, int source, u32 waves, int way, int phase) const {
    u64* signal = signal_in(own_buffer(), source);
    const auto look = [&] { return wire::look_at(signal); };
    const int verdict = await(
        source, phase, look(), look, [&](u64 seen) { return judge(seen, waves); },
        [&] { return misses_another(source, waves, way) ? 2 : 1; });
    if (verdict == kHasCome) return wire::acquire(signal, value(waves));
    lose(source, verdict, phase);
    for (int half = 0; verdict == kTimedOut && half < 2; ++half) {
      wire::signal(signals_in(buffer) + half * kRanks + self.rank, kFarewell, source);
    }
  }

 private:
  // A far peer's state cannot be read. But whoever is holding it up is missing here as well.
  __device__ bool misses_another(int source, u32 waves, int way) const {
#pragma unroll 1
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer == source) continue;
      if (has_lost(peer)) {
        __threadfence_system();
        if (status().lost_in_call[peer] == call) return true;
      } else if (are_neighbours(self.rank, peer)) {
        if (!is_current(look_at(flag_in(own_buffer(), peer)))) return true;
      } else if (puts_to(way, peer, self.rank)) {
        if (judge(wire::look_at(signal_in(own_buffer(), peer)), waves) == kNotYet) return true;
      }
    }
    return false;
  }

  __device__ int judge(u64 seen, u32 waves) const {
    if (!is_current(seen)) return kNotYet;
    if ((seen | kWhole) != value(kWhole)) return kOtherCall;
    return seen < value(waves) ? kNotYet : kHasCome;
  }
};
