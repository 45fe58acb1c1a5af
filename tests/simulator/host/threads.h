// Ranks, blocks, warps and threads as the scheduler keeps them, and in words for a report.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <string>

#include "fiber.h"
#include "machine.h"
#include "tma.h"

using u64 = unsigned long long;

// One entry of a stream, as machine.py fills it in. With no `entry` it is a copy.
struct Operation {
  int rank;
  int blocks, cluster_blocks, threads;
  int shared_bytes, dynamic_shared_bytes;
  char* shared;
  void (*entry)(const void*);
  const char* name;
  const void* from;  // A kernel's parameters.
  void* to;
  size_t bytes;
};

struct Heap {
  char* start;
  size_t bytes;
};

// A rank stands still after so many turns of its warps: until the clock shows `until_ns`, or else
// until all others have finished.
struct Stall {
  int rank;  // -1 for none.
  int after_turns;
  u64 until_ns;
};

enum class Waiting { kNot, kForWarp, kForBlock, kForFlag, kForQuiet, kDone };

struct Warp;
static void run_threads();

struct Thread {
  Fiber fiber{run_threads};
  Warp* warp;
  unsigned index;
  Waiting waiting;
  int barrier;                                     // That it waits at.
  const u64* flag;                                 // That it has last tried to acquire.
  std::deque<std::pair<const u64*, u64>> watched;  // The words that it has last read, as it did.
  u64 naps = 0, swaps_seen = 0;
  long quiet_point;
  BulkStores stores;
  VectorCopies copies;
};

struct Block;

struct Warp {
  Block* block;
  double priority;
  std::vector<Thread*> threads, ready;
  int live = 32, met = 0;
  sim::Collective kind;
  u64 brought[32] = {}, shared[32];
};

struct Block {
  const Operation* kernel;
  unsigned index;
  std::vector<Warp> warps;
  std::vector<char> shared, dynamic_shared;
  std::map<const void*, BulkLoad> loads;  // By barrier.
  int live;
  int met[16] = {};  // By barrier.
  u64 met_in_cluster = 0;
};

struct Rank {
  std::deque<const Operation*> stream;
  std::vector<unsigned> unstarted;  // Clusters, most often of one block.
  std::list<Block> blocks;
  size_t room;  // For blocks of the running kernel.
  double priority;
};

inline std::string where(const Thread& thread) {
  const Block& block = *thread.warp->block;
  return "rank " + std::to_string(block.kernel->rank) + ", " + block.kernel->name + ", block " +
         std::to_string(block.index) + ", thread " + std::to_string(thread.index);
}

// A line for each wait on a flag; else one for each block that is stuck on a barrier.
inline std::string describe_waits(const std::vector<Rank>& ranks) {
  std::string text;
  for (const Rank& rank : ranks) {
    for (const Block& block : rank.blocks) {
      std::string flags, barrier;
      for (const Warp& warp : block.warps) {
        for (const Thread* thread : warp.threads) {
          if (thread->waiting == Waiting::kForFlag) {
            flags += where(*thread) + " waits for the flag at " +
                     std::to_string(u64(thread->flag)) + "\n";
          } else if (thread->waiting != Waiting::kDone && barrier.empty()) {
            const bool for_warp = thread->waiting == Waiting::kForWarp;
            barrier = where(*thread) + " waits for its " + (for_warp ? "warp\n" : "team\n");
          }
        }
      }
      text += flags.empty() ? barrier : flags;
    }
  }
  return text.empty() ? text : "deadlock:\n" + text;
}
