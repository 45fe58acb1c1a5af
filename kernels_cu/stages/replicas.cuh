// Chooses which copy of an expert serves a token. A slot here is a Placement's place for an expert,
// and not a mailbox's. plan/replicas.py lays the table out.
#pragma once

#include "core/warp.cuh"

struct Replicas {
  // For each expert: its number of copies in the upper 16 bits. The lower 16 have its only slot, or
  // else where its slots start in `slots`.
  const u32* of_expert;
  const int* slots;
  u64* load;              // For each expert the tokens that have chosen it; or null.
  const int* live_count;  // Of the batch; or null if all rows hold a token.
  int first;              // These rows are a piece of that batch, from this row on.
  int rank;

  __device__ int assign(int expert, int row) const {
    const u32 token = first + row, entry = of_expert[expert];
    if (load && (!live_count || int(token) < *live_count)) atomicAdd(load + expert, u64(1));
    const u32 copies = entry >> 16, place = u16(entry);
    if (copies == 1) return place;
    // Each run of `copies` tokens has every copy once. Runs start at scrambled copies, so that no
    // period in the routing favours one, and ranks start apart, since some have a single token.
    const u32 mixed = token / copies * 0x9e3779b1u;
    return slots[place + (token + rank + ((mixed ^ mixed >> 15) * 0x85ebca6bu >> 16)) % copies];
  }
};
