// The signals that follow puts, and the wait for them.
#pragma once

#include "network/wire.cuh"
// NVSHMEM's headers come first.
#include "exchange/flags.cuh"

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
