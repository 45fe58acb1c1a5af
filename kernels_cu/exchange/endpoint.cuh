// What a rank keeps between calls. The host reads these declarations: see plan/structs.py.
#pragma once

#include "common/basics.cuh"

// This call's message to a far peer.
struct Cargo {
  const char* from;
  char* to;
  i64 packed;   // Bytes.
  i64 shipped;  // In earlier waves.
};

// All that the rank has sent over the network.
struct Traffic {
  u64 puts;
  u64 bytes;
  u64 signals;
};

// The start of a rank's buffer. Only that rank's kernels write to it.
struct State {
  u32 call;             // The number of the latest send. It wraps around.
  u32 finished_blocks;  // Of the send that is running.
  u32 hands_dealt;      // In that send, by a Dealer.
  u32 resets;
  u32 held_up_in;           // The latest call in which a wait took half the timeout.
  u32 started;              // The `start` of the latest send, until its receive has run.
  char* buffer_of[kRanks];  // Each peer's buffer as mapped here; null once the peer is lost.
  Traffic traffic;
  Cargo cargo[kRanks];
};

// In host memory, so that the host can read it while kernels run.
struct Status {
  i64 bad_value;     // The id or token count that `bad_input` is about.
  int bad_input;     // 0, or one of the codes in plan/constants.py, such as kBadExpert.
  int rows_needed;   // The most that a dispatch needed and its capacity did not hold, or 0.
  int cancelled;     // Set by the host to end every wait.
  int any_lost;      // Set after an entry of `lost`.
  int lost[kRanks];  // 0, kTimedOut, kOtherCall, kGaveUp, kCutOff, or from the host kNamed.
  u32 lost_in_call[kRanks];
  int lost_in_phase[kRanks];  // kDispatch or kCombine.
};

// The first field of every exchange kernel's parameters.
struct Endpoint {
  State* state;
  Status* status;
  u64 timeout_ns;
  u64 start;  // Names a call whose send and receive are enqueued apart; 0 in any other.
  int rank;
};

// Records input that a kernel had to skip, for the next check().
__device__ inline void report_bad_input(const Endpoint& self, int kind, i64 value) {
  self.status->bad_value = value;
  self.status->bad_input = kind;
}
