// The codec of a send that changes no bit. A codec is a row copy that may also write scales.
#pragma once

#include "core/row_copy.cuh"
#include "format/blocks.cuh"

template <class Copy>
struct Verbatim : Copy {
  static constexpr bool kMakesScales = false;

  __device__ Verbatim(typename Copy::Shared& shared, const GlobalScale&) : Copy(shared) {}

  __device__ void start(const char* row, int chunk) { Copy::start(row, chunk, true); }
  __device__ void encode() {}
  template <bool kEvictFirst>
  __device__ void finish(char* row, char*, int chunk) {
    Copy::finish(row, chunk, kEvictFirst);
  }
};
