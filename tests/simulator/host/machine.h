// What a simulated GPU thread can ask of the machine. Every call may switch to another thread.
#pragma once

namespace sim {

struct Index {
  unsigned x;
};

// The running thread's built-in variables.
struct Place {
  Index thread, block, grid;
};
extern Place place;

enum class Collective { kSync, kShuffle, kBallot, kMatch, kReduce, kBulkLoad };

// Waits for the warp, and returns what each of its 32 lanes brought.
const unsigned long long* meet_warp(Collective kind, unsigned long long value);
void meet_block();

// The scheduler may run other warps here.
void step();

unsigned long long poll(const unsigned long long* flag);
void signal(unsigned long long* flag, unsigned long long value);

// A kernel reads the clock only when a poll has failed. The thread sleeps until that flag changes.
unsigned long long clock_after_poll();

// As in ptx.cuh. The whole warp must await a load together.
char* dynamic_shared();
void init_bulk_barrier(unsigned long long* barrier);
void start_bulk_load(char* to, const char* from, unsigned bytes, unsigned long long* barrier);
void await_bulk_load(unsigned long long* barrier, unsigned parity);
void start_bulk_store(char* to, const char* from, unsigned bytes);
void await_bulk_reads();
void await_bulk_stores();
void fence_bulk_copies();

// NVSHMEM's operations, on addresses in the calling rank's symmetric heap.
void put(void* to, const void* from, unsigned long bytes, int peer);
void put_signal(unsigned long long* flag, unsigned long long value, bool add, int peer);
void fence(int peer);
void quiet();

}  // namespace sim
