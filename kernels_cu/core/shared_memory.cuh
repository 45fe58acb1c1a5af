// A block's shared memory, as one struct.
#pragma once

#include "arch/memory.cuh"

// It is dynamic, since a kernel may have no more than 48 KiB of the other kind.
template <class Shared>
__device__ inline Shared& shared_memory() {
  static_assert(sizeof(Shared) <= given::kSharedBytes);
  return *reinterpret_cast<Shared*>(ptx::dynamic_shared());
}
