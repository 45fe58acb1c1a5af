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
inline u64 load_early(const u64* address) { return *address; }

template <class T>
inline T* as_base(T* address) {
  return address;
}

inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

// Whoever reads the line after this gets a wrong result.
inline void discard_line(const void* line) {
  sim::step();
  __builtin_memset(const_cast<void*>(line), 0xdd, 128);
}

using sim::await_bulk_load, sim::await_bulk_reads, sim::await_bulk_stores, sim::dynamic_shared,
    sim::fence_bulk_copies, sim::init_bulk_barrier;

inline void start_bulk_load(char* to, const char* from, u32 bytes, u64* barrier, bool) {
  sim::start_bulk_load(to, from, bytes, barrier);
}

inline void start_bulk_store(char* to, const char* from, u32 bytes, bool) {
  sim::start_bulk_store(to, from, bytes);
}

inline void start_copy(Vector* to, const void* from, bool valid, bool is_wanted = true) {
  if (is_wanted) sim::start_vector_copy(to, valid ? from : nullptr);
}

inline void start_word_copy(void* to, const void* from) { __builtin_memcpy(to, from, 4); }

using sim::end_copy_group;

template <int kLatestLeft>
inline void await_copy_groups() {
  sim::await_copy_groups(kLatestLeft);
}

inline void await_copies() {
  end_copy_group();
  await_copy_groups<0>();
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

// One unit off, as the GPU's may be.
inline float rough_reciprocal(float value) {
  const u32 bits = __float_as_uint(1.0f / value);
  return __uint_as_float(bits - (bits > 0));
}

inline float rough_exp2(float value) { return __builtin_exp2f(value); }

// As on sm_80, so that the cast in software is tested.
constexpr bool kConvertsToE4m3 = false;
u16 to_e4m3_pair(float low, float high);
u32 e4m3_pair_as_float16(u16 pair);
inline u16 half_of(u32 word, bool is_high) { return word >> 16 * is_high; }
inline u32 joined(u16 low, u16 high) { return low | u32(high) << 16; }

// ---- Barriers in shared memory, and the background copies that they wait for. Those are made at
// once, so a stage that is refilled too early spoils the sums.

struct Mbarrier {
  u16 parity;
  u16 arrivals;  // That a phase takes.
  u16 pending;
  u16 words;  // That background copies have yet to bring.
};

inline void init_mbarrier(u64* barrier, u32 arrivals) {
  *barrier = __builtin_bit_cast(u64, Mbarrier{0, u16(arrivals), u16(arrivals), 0});
}

inline void count_now(u64* barrier, int arrivals, int bytes) {
  auto state = __builtin_bit_cast(Mbarrier, *barrier);
  state.pending -= arrivals;
  state.words += bytes / 4;
  const bool ends = state.pending == 0 && state.words == 0;
  if (ends) state = {u16(state.parity ^ 1), state.arrivals, state.arrivals, 0};
  *barrier = __builtin_bit_cast(u64, state);
  if (ends) sim::wake_sleepers_on(barrier);
}

inline void count_at(u64* barrier, int arrivals, int bytes) {
  sim::step();
  count_now(barrier, arrivals, bytes);
}

inline void arrive(u64* barrier) { count_at(barrier, 1, 0); }
inline void arrive_after_copies(u64* barrier) {
  await_copies();
  arrive(barrier);
}

inline void arrive_and_expect(u64* barrier, u32 bytes) { count_at(barrier, 1, bytes); }

inline bool has_phase_ended(u64* barrier, u32 parity) {
  return __builtin_bit_cast(Mbarrier, *barrier).parity != parity;
}

inline void await_phase(u64* barrier, u32 parity) {
  while (__builtin_bit_cast(Mbarrier, sim::poll(barrier)).parity == parity) sim::sleep();
}

inline void prefetch_tensor_map(const TensorMap&) {}
inline void fence_shared_for_async() {}

// The simulated driver's map is the address, a row's bytes, the rows, a box's rows and the stride.
inline void start_tile_load(Vector* to, const TensorMap& map, int row, int byte, u64* barrier,
                            bool) {
  const u64 address = map.opaque[0], row_bytes = map.opaque[1];
  const u64 rows = map.opaque[2], box_rows = map.opaque[3];
  for (u64 i = 0; i < 8 * box_rows; ++i) {
    const u64 r = i / 8, first = byte + i % 8 * 16;
    const auto* from = reinterpret_cast<const Vector*>(address + (row + r) * map.opaque[4] + first);
    to[8 * r + (i % 8 ^ r % 8)] = row + r < rows && first < row_bytes ? *from : Vector{};
  }
  count_at(barrier, 0, -128 * int(box_rows));
}

// ---- Thread block clusters

inline void sync_cluster() { sim::meet_cluster(); }

// The block may end before a late access, so the scheduler gets its chance first.
template <class T>
inline T* in_block(u32 block, T* shared) {
  sim::step();
  return static_cast<T*>(sim::in_cluster(block, shared));
}

inline void arrive_in(u32 block, u64* barrier) { count_now(in_block(block, barrier), 1, 0); }

inline void start_store_in(u32 block, u32* to, u32 word, u64* barrier) {
  *in_block(block, to) = word;
  count_now(in_block(block, barrier), 0, -4);
}

inline void await_store(u64* barrier, u32 parity) { await_phase(barrier, parity); }

template <int kBlocks>
inline void start_tile_multicast(Vector* to, const TensorMap& map, int row, int byte,
                                 u64* barrier) {
  for (u32 block = 0; block < kBlocks; ++block)
    start_tile_load(in_block(block, to), map, row, byte, in_block(block, barrier), false);
}

// ---- Tensor cores

template <int kRegisters>
inline void keep_registers() {}
template <int kRegisters>
inline void take_registers() {}

template <Operand kType>
inline float operand_at(const void* tile, int row, int channel) {
  const int byte = channel * (kType == Operand::kE4m3 ? 1 : 2);
  const u8* at = static_cast<const u8*>(tile) + 128 * row + (byte ^ row % 8 * 16);
  if constexpr (kType == Operand::kE4m3) {
    const int exponent = *at >> 3 & 15, digits = *at % 8 + (exponent ? 8 : 0);
    const float size = digits * __uint_as_float(max(exponent, 1) + 117 << 23);
    return *at % 128 == 127 ? __builtin_nanf("") : *at < 128 ? size : -size;
  }
  const u16 bits = at[0] | at[1] << 8;
  return kType == Operand::kBfloat16 ? __uint_as_float(u32(bits) << 16) : from_float16(bits);
}

template <Operand kType, int kFragments, class Meanwhile>
[[gnu::optimize("O2"), gnu::flatten]] inline void multiply_tiles(float (&sums)[kFragments][4],
                                                                 const void* rows,
                                                                 const void* columns, u32 adds,
                                                                 Meanwhile meanwhile) {
  __syncwarp();
  meanwhile();
  constexpr int kChannels = kType == Operand::kE4m3 ? 128 : 64;
  float own[2][kChannels];
  for (int i = 0; i < 2 * kChannels; ++i) {
    const int row = threadIdx.x / 32 % 4 * 16 + i / kChannels * 8 + lane_id() / 4;
    own[i / kChannels][i % kChannels] = operand_at<kType>(rows, row, i % kChannels);
  }
  for (int i = 0; i < 2 * kFragments; ++i) {
    float upper = 0, lower = 0;
    for (int channel = 0; channel < kChannels; ++channel) {
      const float weight =
          operand_at<kType>(columns, i / 2 * 8 + lane_id() % 4 * 2 + i % 2, channel);
      upper += own[0][channel] * weight;
      lower += own[1][channel] * weight;
    }
    float* sum = &sums[i / 2][i % 2];
    sum[0] = adds ? sum[0] + upper : upper;
    sum[2] = adds ? sum[2] + lower : lower;
  }
}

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
