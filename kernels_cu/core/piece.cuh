// Rows move in pieces: one piece is what a warp holds in its registers.
#pragma once

#include "arch/memory.cuh"
#include "core/warp.cuh"

template <int kBytes>
struct alignas(kBytes) Unit {
  u8 byte[kBytes];
};

// The widest type that a row of kBytes is a whole number of.
template <int kBytes>
using UnitOfRow = typename Select<kBytes % 16 == 0, Vector, Unit<kBytes & -kBytes>>::Type;

template <bool kEvictFirst, class T>
__device__ inline T load_unit(const T* address) {
  return *address;
}
template <bool kEvictFirst>
__device__ inline Vector load_unit(const Vector* address) {
  return ptx::load<kEvictFirst>(address);
}

template <bool kEvictFirst, class T>
__device__ inline void store_unit(T* address, const T& value) {
  *address = value;
}
template <bool kEvictFirst>
__device__ inline void store_unit(Vector* address, const Vector& value) {
  ptx::store<kEvictFirst>(address, value);
}

// A warp's registers for one piece of a row of kBytes. Each lane holds kUnits units, of 16 bytes if
// the row's length allows. `index` says which piece of the row, and a place is a unit's number in
// it.
template <int kBytes, int kUnits>
struct Piece {
  using Type = UnitOfRow<kBytes>;
  static constexpr int kRowUnits = kBytes / sizeof(Type);
  static constexpr int kPieceBytes = kUnits * kLanes * sizeof(Type);
  static constexpr int kPerRow = ceil_div(kRowUnits, kUnits* kLanes);

  Type units[kUnits];

  __device__ static int place_of(int index, int unit) {
    return (index * kUnits + unit) * kLanes + lane_id();
  }

  __device__ static bool is_in_row(int place) {
    return kRowUnits % (kUnits * kLanes) == 0 || place < kRowUnits;
  }

  template <bool kEvictFirst = false>
  __device__ void load(const char* row, int index) {
    const auto* first = reinterpret_cast<const Type*>(row) + u32(place_of(index, 0));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const bool is_there = is_in_row(place_of(index, unit));
      units[unit] = is_there ? load_unit<kEvictFirst>(first + unit * kLanes) : Type{};
    }
  }

  template <bool kEvictFirst = false>
  __device__ void store(char* row, int index) const {
    auto* first = reinterpret_cast<Type*>(row) + u32(place_of(index, 0));
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (is_in_row(place_of(index, unit)))
        store_unit<kEvictFirst>(first + unit * kLanes, units[unit]);
    }
  }
};

// The whole warp writes a row of zeros.
template <int kBytes>
__device__ inline void store_zeros(char* row) {
  using Zeros = Piece<kBytes, 1>;
#pragma unroll 1
  for (int index = 0; index < Zeros::kPerRow; ++index) Zeros{}.store(row, index);
}

// The whole warp drops from the L2 cache the whole lines of a chunk that it has read, and that
// nobody will read again, so that they are never written back to memory. The first kRows lanes
// each name a row of kBytes that starts on a line, or null.
template <int kBytes, int kChunkBytes, int kRows>
__device__ inline void discard_chunk(const char* row, int chunk) {
  static_assert(kChunkBytes % kCacheLineBytes == 0);
  constexpr int kLines = kChunkBytes / kCacheLineBytes;
  // Every lane's reads come first.
  __syncwarp();
#pragma unroll 2
  for (int base = 0; base < kRows * kLines; base += kLanes) {
    const u32 number = base + lane_id();
    const char* start = kRows == 1 ? row : from_lane(row, number / kLines);
    const int byte = chunk * kChunkBytes + number % kLines * kCacheLineBytes;
    if (number < kRows * kLines && start && byte + kCacheLineBytes <= kBytes) {
      ptx::discard_line(start + byte);
    }
  }
}
