// The host twin of kernels_cu/arch, all but types.cuh.
#pragma once

#include "core/warp.cuh"

namespace ptx {

inline u64 load_acquire_system(const u64* address) { return sim::poll(address); }
inline void store_release_system(u64* address, u64 value) { sim::signal(address, value); }
inline u64 load_relaxed_system(const u64* address) { return sim::peek(address); }
inline u32 add_acquire_release(u32* counter, u32 amount) { return atomicAdd(counter, amount); }

inline u32 warp_in_block() { return threadIdx.x / kLanes; }

template <int kBarrier, int kCount>
inline void sync_named_barrier() {
  sim::meet_at_barrier(kBarrier, kCount);
}

template <int kBarrier, int kCount>
inline void arrive_at_barrier() {
  sim::meet_warp(sim::Collective::kSync, 0);
  sim::arrive_at_barrier(kBarrier, kCount);
}

template <int kBarrier, int kCount>
inline void await_barrier() {
  sim::meet_at_barrier(kBarrier, kCount);
}

inline void evaluate_now(int&, int&, int&, int&) {}

// A rank's kernels run strictly one after another.
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}

constexpr int kQuickLooks = 1;
inline u64 nanoseconds() { return sim::clock(); }
inline void sleep(u32) { sim::sleep(); }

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

inline int load_early(const int* address) { return *address; }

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

// ---- Tensor cores. A background copy is made at once.

inline void start_copy(Vector* to, const void* from, bool valid) {
  *to = valid ? *static_cast<const Vector*>(from) : Vector{};
}

inline void end_copy_group() {}
template <int kStillRunning>
inline void await_copy_groups() {}

inline Vector load_matrices(const Vector* row) {
  const u64* rows = sim::meet_warp(sim::Collective::kShuffle, u64(row));
  Vector v;
  for (int m = 0; m < 4; ++m) {
    v.word[m] = reinterpret_cast<const Vector*>(rows[8 * m + lane_id() / 4])->word[lane_id() % 4];
  }
  return v;
}

template <bool kBfloat>
inline void multiply_add(float (&sum)[4], const Vector& a, u32 b0, u32 b1) {
  // Four lanes hold a row of `a` or a column of `b`, four numbers each.
  const auto gather = [](u32 low, u32 high, int first, int count, float (*into)[16]) {
    const u64* all = sim::meet_warp(sim::Collective::kShuffle, u64(high) << 32 | low);
    for (int i = 0; i < 16 * count; ++i) {
      const u16 bits = all[4 * first + i / 4] >> 16 * (i % 4);
      into[i / 16][i % 16] = kBfloat ? __uint_as_float(u32(bits) << 16) : from_float16(bits);
    }
  };
  float rows[2][16], columns[2][16];
  gather(a.word[0], a.word[2], lane_id() / 4, 1, &rows[0]);
  gather(a.word[1], a.word[3], lane_id() / 4, 1, &rows[1]);
  gather(b0, b1, lane_id() % 4 * 2, 2, columns);
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) sum[i] += rows[i / 2][k] * columns[i % 2][k];
  }
}

}  // namespace ptx
