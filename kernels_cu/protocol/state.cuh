// What a rank keeps between calls. The host reads these declarations: see plan/structs.py.
#pragma once

#include "core/nodes.cuh"

enum Phase { kDispatch = 0, kCombine = 1 };

// Why a peer is lost, in order: this rank timed out on it; it made a different call; it timed out
// on this rank; the link fell with some other loss; or the caller named it.
enum Loss { kTimedOut = 1, kOtherCall = 2, kGaveUp = 3, kCutOff = 4, kNamed = 5 };

enum BadInput {
  kBadExpert = 1,
  kBadTokenCount = 2,
  kStaleHandle = 3,
  kTooFewRows = 4,
  kOtherStart = 5,
  kTooFewColumns = 6,
  kTooManyRanks = 7,
  kExpertNotSent = 8
};

// All that the rank has sent over the network.
struct Traffic {
  u64 puts;
  u64 bytes;
  u64 signals;
};

// The next job of each stage, for blocks to claim. The call before has zeroed them.
struct WorkCounters {
  u32 announcing;
  u32 sending;
  u32 relaying_headers;
  u32 relaying;
  u32 receiving;
  u32 arrivals;  // Not jobs: the handle's arrivals that are taken, beyond the dense ones.
};

// The start of a rank's buffer. Only that rank writes to it.
struct State {
  u64 call;     // The number of the latest call, once all blocks of its first launch have started.
  u32 resets;   // How often the host has reset the buffer. A handle from before that is stale.
  u32 started;  // The `start` of the latest call, until its last launch.
  u64 held_up_in;  // The latest call in which a wait took half the timeout.
  WorkCounters work[2];
  Traffic traffic;
  State* twin;   // With masks: another buffer, which loses each peer that this one does; or null.
  u32 epoch;     // How often this rank has cleared its masks by itself: see epochs.cuh.
  int is_alone;  // It has masked itself.
  char* buffer_of[kRanks];  // Each peer's buffer as mapped here.
  u64 verdicts[kRanks];     // With masks: the stamp of a call, and whether the header came in it.
  u64 missed_in[kRanks];    // The latest dispatch in which the header came, but a token did not.
  int lost[kRanks];         // 0 or a Loss.
  // Far from `call`: while blocks poll a cache line, additions to it take several times as long.
  u32 started_blocks;
  u32 finished_blocks;
};

// In host memory, so that the host can read it while kernels run.
struct Status {
  i64 bad_value;     // The id or token count that `bad_input` is about.
  int bad_input;     // 0 or a BadInput.
  int rows_needed;   // The most that a dispatch needed and its capacity did not hold, or 0.
  int cancelled;     // Set by the host to end every wait.
  int any_lost;      // Set after an entry of `lost`.
  int lost[kRanks];  // 0 or a Loss.
  u64 lost_in_call[kRanks];
  int lost_in_phase[kRanks];
};

// The first field of every exchange kernel's parameters.
struct Endpoint {
  State* state;
  Status* status;
  u64 timeout_ns;
  u64 start;  // Names a call whose halves are enqueued apart; 0 in any other.
  int rank;
};

// Records input that a kernel had to skip, for the next check().
__device__ inline void report_bad_input(const Endpoint& self, int kind, i64 value) {
  self.status->bad_value = value;
  self.status->bad_input = kind;
}
