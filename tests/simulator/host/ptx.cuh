// The host twin of kernels_cu/common/ptx.cuh, without the tensor cores.
#pragma once

#include "common/basics.cuh"

namespace ptx {

inline u64 load_acquire_system(const u64* address) { return sim::poll(address); }
inline void store_release_system(u64* address, u64 value) { sim::signal(address, value); }

inline u32 count_acquire_release(u32* counter, u32 last) {
  sim::step();
  const u32 old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

// A rank's kernels run strictly one after another.
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}

inline u64 nanoseconds() { return sim::clock_after_poll(); }
inline void sleep(u32) {}

template <bool kEvictFirst>
inline Vector load(const Vector* address) {
  sim::step();
  return *address;
}

template <bool kEvictFirst>
inline void store(Vector* address, const Vector& value) {
  sim::step();
  *address = value;
}

inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

// Whoever reads the line after this gets a wrong result.
inline void discard_line(const void* line) {
  sim::step();
  __builtin_memset(const_cast<void*>(line), 0xdd, 128);
}

inline void prefetch_bulk(const void* address, u32 bytes, bool) {
  prefetch(address);
  prefetch(static_cast<const char*>(address) + bytes - 1);
}

using sim::await_bulk_load, sim::await_bulk_reads, sim::await_bulk_stores, sim::dynamic_shared,
    sim::fence_bulk_copies, sim::init_bulk_barrier;

inline void start_bulk_load(char* to, const char* from, u32 bytes, u64* barrier, bool) {
  sim::start_bulk_load(to, from, bytes, barrier);
}

inline void start_bulk_store(char* to, const char* from, u32 bytes, bool) {
  sim::start_bulk_store(to, from, bytes);
}

inline u32 to_bfloat16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_bfloat16_pair(float low, float high) {
  return to_bfloat16(low) | to_bfloat16(high) << 16;
}

inline u32 to_float16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
inline u32 to_float16_pair(float low, float high) {
  return to_float16(low) | to_float16(high) << 16;
}
inline float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

// As on sm_80, so that the cast in software is tested.
constexpr bool kConvertsToE4m3 = false;
u16 to_e4m3_pair(float low, float high);

}  // namespace ptx
