// A job's tokens on a job's links, and the slot that each has there.
#pragma once

#include "protocol/link.cuh"

// In place of a tag: the token is past the end of its rank's, or the link is lost.
constexpr int kNoToken = -1;
constexpr int kMissed = -2;

// One token on one link.
struct alignas(16) Cell {
  char* slot = nullptr;  // Null unless the tag is positive.
  short tag = 0;
  short rows = 1;  // That the slot holds.
  int note = 0;    // For the stage's own use.
};

// The cells of one job, as a table of tokens by links, and the ways for a team to go through it. It
// has up to kMostLinks links, and as many tokens as give about kMostCells.
template <class Team, int kMostLinks, int kMostCells = Team::kThreads>
struct Batch {
  static constexpr int kMostTokens = larger(kMostCells / kMostLinks, 1);
  static constexpr int kCells = kMostTokens * kMostLinks;
  using Cells = Cell[kCells];

  Run tokens;
  Run links;
  Cell* cells;  // In shared memory.

  __device__ int index_of(int token, int link) const {
    return (token - tokens.begin) * kMostLinks + link - links.begin;
  }

  // One past the last cell's index. A job with only some of the links leaves gaps below it.
  __device__ int end() const { return tokens.size() * kMostLinks; }
  __device__ bool has(int index) const { return index < end() && link_of(index) < links.end; }

  // An empty cell if the link is another job's.
  __device__ Cell at(int token, int link) const {
    return links.has(link) ? cells[index_of(token, link)] : Cell{};
  }

  // A thread for each cell: visit(cell, token, link).
  template <class Visit>
  __device__ void for_each_cell(Visit visit) const {
    Team::template for_each<kCells>(end(), [&](int index) {
      if (link_of(index) < links.end) visit(cells[index], token_of(index), link_of(index));
    });
  }

  // As for_each_cell, with a barrier of the team between a thread's prepare(cell, token, link) and
  // its visit(what that returned). A thread with several cells prepares only the first so early.
  template <class Prepare, class Visit>
  __device__ void for_each_cell_after_sync(Prepare prepare, Visit visit) const {
    const auto prepared = [&](int index) {
      return prepare(has(index) ? cells[index] : Cell{nullptr, kNoToken}, token_of(index),
                     link_of(index));
    };
    const auto first = prepared(Team::thread());
    Team::sync();
    visit(first);
#pragma unroll 1
    for (int index = Team::thread() + Team::kThreads; kCells > Team::kThreads && index < end();
         index += Team::kThreads)
      visit(prepared(index));
  }

  // A warp for each of the kParts of each cell with a positive tag: visit(cell, token, link, part).
  // The last warps are first, since the first ones have cells to fill in.
  template <int kParts, class Visit>
  __device__ void for_each_slot(Visit visit) const {
    u32 item = Team::kWarps - 1 - Team::warp();
#pragma unroll 1
    for (int base = 0; base < end(); base += kLanes) {
      const int own = base + lane_id();
      const u32 filled = lanes_where(has(own) && cells[own].tag > 0);
      const u32 items = __popc(filled) * kParts;
#pragma unroll 1
      for (; item < items; item += Team::kWarps) {
        const int index = base + nth_lane(filled, item / kParts);
        visit(Cell(cells[index]), token_of(index), link_of(index), item % kParts);
      }
      item -= items;
    }
  }

  // kWidth lanes for each cell, and the first warps first: visit(cell, token, link). The whole warp
  // makes each call, so some lanes' cells may have no slot.
  template <int kWidth, class Visit>
  __device__ void for_each_slot_by_lanes(Visit visit) const {
    constexpr int kEach = kLanes / kWidth;
    for_each_step<kCells, Team::kWarps * kEach>(Team::warp() * kEach, end(), [&](int base) {
      const int own = base + lane_id() / kWidth;
      const Cell cell = has(own) ? cells[own] : Cell{};
      if (lanes_where(cell.slot)) visit(cell, token_of(own), link_of(own));
    });
  }

  // The whole warp calls this. Lane k gets the token's cell whose tag is k + 1, or an empty one.
  __device__ Cell by_tag(int token) const {
    const Cell* own = cells + index_of(token, links.begin);
    int found = kNone;
    if constexpr (kMostLinks <= 8) {
#pragma unroll
      for (int link = 0; link < kMostLinks; ++link) {
        if (link < links.size() && own[link].tag == lane_id() + 1) found = link;
      }
    }
#pragma unroll 1
    for (int base = 0; kMostLinks > 8 && base < links.size(); base += kLanes) {
      const int tag = base + lane_id() < links.size() ? own[base + lane_id()].tag : 0;
#pragma unroll
      for (int k = 0; k < kTopK; ++k) {
        const u32 holders = lanes_where(tag == k + 1);
        if (holders && lane_id() == k) found = base + first_lane(holders);
      }
    }
    return found == kNone ? Cell{} : own[found];
  }

 private:
  __device__ int token_of(u32 index) const { return tokens.begin + index / kMostLinks; }
  __device__ int link_of(u32 index) const { return links.begin + index % kMostLinks; }
};
