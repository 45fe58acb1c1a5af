// Rows move in pieces: one piece is what a warp holds in its registers.
#pragma once

#include "ptx.cuh"

template <int kBytes>
struct alignas(kBytes) Unit {
  u8 byte[kBytes];
};

// The widest type that a row of kBytes is a whole number of.
template <int kBytes, bool kWholeVectors = kBytes % sizeof(Vector) == 0>
struct UnitOfRow {
  using Type = Vector;
};
template <int kBytes>
struct UnitOfRow<kBytes, false> {
  using Type = Unit<kBytes & -kBytes>;
};

template <class T>
__device__ inline T load_unit(const T* address) {
  return *address;
}
__device__ inline Vector load_unit(const Vector* address) { return ptx::load_once(address); }

template <class T>
__device__ inline void store_unit(T* address, const T& value) {
  *address = value;
}
__device__ inline void store_unit(Vector* address, const Vector& value) {
  ptx::store(address, value);
}

// Piece number `index` of a row of kBytes, kUnits to a lane.
template <int kBytes, int kUnits>
struct Piece {
  using Type = typename UnitOfRow<kBytes>::Type;
  static constexpr int kRowUnits = kBytes / sizeof(Type);
  static constexpr int kPerRow = ceil_div(kRowUnits, kUnits* kLanes);

  Type units[kUnits];

  __device__ static int place_of(int index, int unit) {
    return (index * kUnits + unit) * kLanes + lane_id();
  }

  __device__ static bool is_in_row(int place) {
    return kRowUnits % (kUnits * kLanes) == 0 || place < kRowUnits;
  }

  __device__ void load(const char* row, int index) {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int place = place_of(index, unit);
      units[unit] =
          is_in_row(place) ? load_unit(reinterpret_cast<const Type*>(row) + place) : Type{};
    }
  }

  __device__ void store(char* row, int index) const {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int place = place_of(index, unit);
      if (is_in_row(place)) store_unit(reinterpret_cast<Type*>(row) + place, units[unit]);
    }
  }
};
