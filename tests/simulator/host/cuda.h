// CUDA's built-ins for a host compiler. Included before a kernel's file.
#pragma once

#include "machine.h"

#define __device__
#define __global__
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
// One copy for all blocks: the scheduler swaps this section's contents when it changes block.
#define __shared__ static __attribute__((section("block_shared")))

#define threadIdx sim::place.thread
#define blockIdx sim::place.block
#define gridDim sim::place.grid

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

inline float fabsf(float x) { return __builtin_fabsf(x); }
#define expf __builtin_expf
#define __fdividef(a, b) ((a) / (b))
inline float fmaxf(float a, float b) { return a != a ? b : max(a, b); }
inline float fminf(float a, float b) { return a != a ? b : min(a, b); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned count) {
  return ((unsigned long long)high << 32 | low) << min(count, 32u) >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned atomicOr(unsigned* address, unsigned bits) {
  sim::step();
  return __atomic_fetch_or(address, bits, __ATOMIC_RELAXED);
}
template <class T>
inline T atomicAdd(T* address, T value) {
  sim::step();
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

template <class T>
inline T atomicExch(T* address, T value) {
  sim::step();
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}
template <class T>
inline T atomicCAS(T* address, T expected, T value) {
  sim::step();
  const T old = *address;
  if (old != expected) return old;
  *address = value;
  sim::note_swap();
  return old;
}

inline void __threadfence_system() { sim::step(); }
inline void __syncthreads() { sim::meet_at_barrier(0, sim::place.threads.x); }
inline void __syncwarp() { sim::meet_warp(sim::Collective::kSync, 0); }

namespace sim {

inline int lane() { return place.thread.x % 32; }

inline const unsigned long long* meet(unsigned mask, Collective kind, unsigned long long value) {
  if (mask != 0xffffffffu) __builtin_trap();  // Only whole warps are modelled.
  return meet_warp(kind, value);
}

}  // namespace sim

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  __builtin_memcpy(&value, &sim::meet(mask, sim::Collective::kShuffle, bits)[lane & 31],
                   sizeof value);
  return value;
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, sim::lane() < distance ? sim::lane() : sim::lane() - distance);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, sim::lane() ^ bits);
}

inline unsigned __ballot_sync(unsigned mask, bool condition) {
  const auto* all = sim::meet(mask, sim::Collective::kBallot, condition);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(all[lane]) << lane;
  return lanes;
}

inline unsigned __match_any_sync(unsigned mask, unsigned value) {
  const auto* all = sim::meet(mask, sim::Collective::kMatch, value);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(all[lane] == value) << lane;
  return lanes;
}

inline int __reduce_add_sync(unsigned mask, unsigned value) {
  const auto* all = sim::meet(mask, sim::Collective::kReduce, value);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += all[lane];
  return sum;
}

template <class T>
T __reduce_max_sync(unsigned mask, T value) {
  const auto* all = sim::meet(mask, sim::Collective::kReduce, value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, T(all[lane]));
  return value;
}

inline int __reduce_min_sync(unsigned mask, int value) { return -__reduce_max_sync(mask, -value); }
