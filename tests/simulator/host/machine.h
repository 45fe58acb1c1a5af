// What a simulated GPU thread can ask of the machine. Every call may switch to another thread.
#pragma once

namespace sim {

struct Index {
  unsigned x;
};

// The running thread's built-in variables.
struct Place {
  Index thread, block, grid, threads;
};
extern Place place;

enum class Collective { kSync, kShuffle, kBallot, kMatch, kReduce, kBulkLoad };

// Waits for the warp, and returns what each of its 32 lanes brought.
const unsigned long long* meet_warp(Collective kind, unsigned long long value);
// Waits for so many threads of the block.
void meet_at_barrier(int barrier, int threads);
// Counts as one of them, and goes on.
void arrive_at_barrier(int barrier, int threads);

// Waits for all threads of the block's cluster.
void meet_cluster();
// The same place in the dynamic shared memory of one of its blocks.
void* in_cluster(unsigned block, void* shared);

// The scheduler may run other warps here.
void step();

// `poll` is for a flag that is waited for, and `peek` for any other word that can end the wait.
unsigned long long poll(const unsigned long long* flag);
unsigned long long peek(const unsigned long long* word);
void signal(unsigned long long* flag, unsigned long long value);

unsigned long long clock();

// Until a word changes that the thread has just read, a compare-and-swap succeeds, or time passes.
void sleep();
void note_swap();
void wake_sleepers_on(const unsigned long long* word);

// As in tma.cuh. The whole warp must await a load together.
char* dynamic_shared();
void init_bulk_barrier(unsigned long long* barrier);
void start_bulk_load(char* to, const char* from, unsigned bytes, unsigned long long* barrier);
void await_bulk_load(unsigned long long* barrier, unsigned parity);
void start_bulk_store(char* to, const char* from, unsigned bytes);
void await_bulk_reads();
void await_bulk_stores();
void fence_bulk_copies();

void start_vector_copy(void* to, const void* from);
void end_copy_group();
void await_copy_groups(int latest_left);

// NVSHMEM's operations, on addresses in the calling rank's symmetric heap.
void put(void* to, const void* from, unsigned long bytes, int peer);
void put_signal(unsigned long long* flag, unsigned long long value, bool add, int peer);
void fence(int peer);
void quiet();

}  // namespace sim
