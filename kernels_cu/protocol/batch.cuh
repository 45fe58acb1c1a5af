// A job's tokens on a job's links, and the slot that each has there.
#pragma once

#include "protocol/link.cuh"

// In place of a tag: the token is past the end of its rank's, or the link is lost.
constexpr int kNoToken = -1;
constexpr int kMissed = -2;

// One token on one link.
struct Cell {
  char* slot = nullptr;  // Null unless the tag is positive.
  short tag = 0;
  short rows = 1;  // That the slot holds.
  int note = 0;    // For the stage's own use.
};

// A team's shared memory for a batch on up to kMostLinks.
template <class Team, int kMostLinks>
struct Cells {
  static constexpr int kSize = larger(Team::kThreads, kMostLinks);
  static constexpr int kMostTokens = kSize / kMostLinks;
  Cell all[kSize];
};

template <class Team>
struct Batch {
  Run tokens;
  Run links;
  Cell* cells;

  __device__ int size() const { return tokens.size() * links.size(); }
  __device__ int token_of(u32 index) const { return tokens.begin + index / links.size(); }
  __device__ int link_of(u32 index) const { return links.begin + index % links.size(); }

  // An empty cell if the link is another job's.
  __device__ Cell at(int token, int link) const {
    if (!links.has(link)) return {};
    return cells[(token - tokens.begin) * links.size() + link - links.begin];
  }

  // A thread for each cell: visit(cell, token, link).
  template <class Visit>
  __device__ void for_each_cell(Visit visit) const {
#pragma unroll 1
    for (int index = Team::thread(); index < size(); index += Team::kThreads) {
      visit(cells[index], token_of(index), link_of(index));
    }
  }

  // A warp for each of the kParts of each cell that has a slot: visit(cell, token, link, part).
  template <int kParts, class Visit>
  __device__ void for_each_slot(Visit visit) const {
    int item = Team::warp();
#pragma unroll 1
    for (int base = 0; base < size(); base += kLanes) {
      const u32 filled = lanes_where(base + lane_id() < size() && cells[base + lane_id()].slot);
      const int items = __popc(filled) * kParts;
#pragma unroll 1
      for (; item < items; item += Team::kWarps) {
        const int index = base + nth_lane(filled, item / kParts);
        visit(cells[index], token_of(index), link_of(index), item % kParts);
      }
      item -= items;
    }
  }

  // The whole warp calls this. Lane k gets the token's cell whose tag is k + 1, or an empty one.
  __device__ Cell by_tag(int token) const {
    const Cell* own = cells + (token - tokens.begin) * links.size();
    int found = kNone;
#pragma unroll 1
    for (int base = 0; base < links.size(); base += kLanes) {
      const int tag = base + lane_id() < links.size() ? own[base + lane_id()].tag : 0;
#pragma unroll
      for (int k = 0; k < kTopK; ++k) {
        const u32 holders = lanes_where(tag == k + 1);
        if (holders && lane_id() == k) found = base + first_lane(holders);
      }
    }
    return found == kNone ? Cell{} : own[found];
  }
};
