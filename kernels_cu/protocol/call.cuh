// One call, as one of its launches sees it.
#pragma once

#include "core/shared_memory.cuh"
#include "core/team.cuh"
#include "protocol/link.cuh"

// A launch has up to five teams. One of no threads is left out. The announcers send the headers,
// and a dispatch's mappers turn those that come into rows.
using Announcers = Team<0, given::kAnnouncers, 1>;
using Senders = Team<kLanes, given::kSenders, 2>;
using Relays = Team<Senders::kEnd, given::kRelays, 3>;
using Mappers = Team<Relays::kEnd, given::kMappers, 4>;
using Receivers = Team<Mappers::kEnd, given::kReceivers, 5>;
constexpr int kFirstSpareBarrier = 6;
// In Call::begin the block's first warp loads the State, and its last runs count_block, which is
// slow. So those two exist even with no announcers or no receivers, and are then in no team.
static_assert(Announcers::kWarps <= 1 &&
              Receivers::kEnd + (Receivers::kThreads == 0) * kLanes == kThreads);

// Whether this call's tokens cross the network once for each node, by way of a relay there.
constexpr bool kForwards = given::kForwards;

// The tokens that a team handles in a launch: [begin, end), whichever of those there are.
struct Part {
  int begin;
  // Negative if the team has nothing to do, 0 if it handles only the headers, and above kMaxTokens
  // if it goes on to the last token.
  int end;

  __device__ bool runs() const { return end >= 0; }
  // A team that does not go on to the end finds its slots free, or filled, by earlier launches.
  __device__ bool runs_to_end() const { return end > kMaxTokens; }
};

// What a launch does. Most calls are one launch that does everything.
struct Step {
  Part sent;
  Part relayed;
  Part received;
  int opens;   // It is the call's first launch.
  int closes;  // It is the last.
  int ring;    // In a long call: the slots of a link that tokens take turns in.
  int batch;   // In a long call: the tokens of a job.

  __device__ bool only_sends() const { return !received.runs() && !relayed.runs(); }
};

// A digest of what kind of call this is. It travels in every header's word, and a peer with another
// is lost as kOtherCall.
struct Signature {
  const u32* dispatch;  // Names the dispatch that this call follows, or its layer; else null.
  u32 kind;

  __device__ u32 value() const { return kind + (dispatch ? *dispatch : 0); }
};

// A block's copy of what it needs of the State. Lives in shared memory.
struct CallShared {
  u64 number;
  u32 signature;
  u32 epoch;
  char* buffer_of[kRanks];
  int is_lost[kRanks];  // As far as this block knows.

  // One warp calls this.
  __device__ void load(const Endpoint& self, const Step& step, const Signature& signed_as) {
    const volatile State& state = *self.state;
    constexpr int kEach = ceil_div(kRanks, kLanes);
    char* buffers[kEach];
    int losses[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int peer = min(i * kLanes + lane_id(), kRanks - 1);
      buffers[i] = state.buffer_of[peer];
      losses[i] = state.lost[peer];
    }
    const u64 latest = state.call;
    const u32 own_epoch = kMasks ? state.epoch : 0;
    const u32 value = signed_as.value();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int peer = i * kLanes + lane_id();
      if (peer >= kRanks) continue;
      buffer_of[peer] = buffers[i];
      is_lost[peer] = losses[i];
    }
    if (lane_id() != 0) return;
    number = latest + step.opens;
    signature = value;
    if (kMasks) epoch = own_epoch;
  }
};

// The lowest bits of a header's word. For kManyTokens or more, only the header itself has the
// count.
constexpr int kTokenBits = 10;
constexpr int kManyTokens = (1 << kTokenBits) - 1;

// Counts this block as having read the call's number. The last block to do so stores the new
// number, and zeroes the next call's work counters. Nothing waits for that.
static __device__ __noinline__ void count_block(State* state, u64 start, u64 number) {
  if (lane_id() != 0) return;
  if (ptx::add_acquire_release(&state->started_blocks, 1) != gridDim.x - 1) return;
  state->started_blocks = 0;
  state->started = start;
  state->work[~number & 1] = {};
  static_cast<volatile u64&>(state->call) = number;
}

// The host does not see the replays of other frameworks' graphs, so only the GPU can tell that a
// call came between a start and its wait.
static __device__ __noinline__ void end_start(const Endpoint& self) {
  if (lane_id() != 0) return;
  volatile State& state = *self.state;
  if (state.started != self.start) report_bad_input(self, kOtherStart, 0);
  state.started = 0;
}

// What every stage knows of the call under way: its number, its half, and where the links lie.
struct Call {
  const Endpoint& self;
  const Step& step;
  CallShared& shared;
  int phase;
  // The call's number comes from device memory and never from the host: that is why a graph can be
  // replayed at any point in any sequence of calls.
  u64 number = 0;  // From `begin` on.

  // Every warp calls this once, naming its team, and it holds a barrier of the whole block.
  // load_more() is for other loads that the barrier is to cover.
  template <class Team, class LoadMore>
  __device__ void begin(Team, int warp, const Signature& signature, LoadMore load_more) {
    if (Team::has_first(warp)) {
      shared.load(self, step, signature);
    } else {
      load_more();
    }
    Block::sync();
    number = shared.number;
    if (!Team::has_last(warp)) return;
    if (step.opens) {
      count_block(self.state, self.start, number);
    } else if (step.closes && self.start != 0 && blockIdx.x == 0) {
      end_start(self);
    }
  }

  // The experts' weights have pushed the State and the links' header words out of the L2 cache
  // since the last call.
  __device__ static void prefetch(const Endpoint& self) {
    LastWarp::prefetch(self.state, kStatisticsOffset);
    char* buffer = reinterpret_cast<char*>(self.state);
    const int link = lane_id() * gridDim.x + blockIdx.x;
    if (link < kRanks) ptx::prefetch(link_in(buffer, link));
  }

  __device__ int half() const { return number & 1; }
  __device__ State& state() const { return *self.state; }
  __device__ volatile Status& status() const { return *self.status; }
  __device__ WorkCounters& work() const { return state().work[half()]; }
  __device__ char* own_buffer() const { return reinterpret_cast<char*>(self.state); }
  __device__ Statistics& statistics() const {
    return *reinterpret_cast<Statistics*>(own_buffer() + kStatisticsOffset);
  }
  __device__ Link* link_here(int index) const { return link_in(own_buffer(), index); }
  __device__ Link* link_at(int peer, int index) const {
    return link_in(shared.buffer_of[peer], index);
  }

  // Flags and credits are never cleared. 39 bits of its number tell this call's from those of
  // earlier ones, and one bit from a word that was never written.
  __device__ u64 stamp(u32 value) const { return number << 25 | 1 << 24 | value; }
  // The word that signals a header: the call's number, the signature, a bit that is always set, and
  // the count of tokens, so that a receiver can share those out before it reads the header.
  __device__ u64 header_word(int tokens) const {
    return number << 32 | shared.signature << (kTokenBits + 1) | 1 << kTokenBits |
           min(tokens, kManyTokens);
  }

  // These are for token `token` of a rank that has `tokens` in this call.
  __device__ int slot_of(int token, int tokens) const {
    return is_long(tokens) ? u32(token) % u32(step.ring) : token;
  }
  __device__ bool needs_credit(int token, int tokens) const {
    return is_long(tokens) && token >= step.ring;
  }
  __device__ bool earns_credit(int token, int tokens) const {
    return is_long(tokens) && token + step.ring < tokens;
  }
  __device__ static bool is_long(int tokens) { return kMaxTokens > kWindow && tokens > kWindow; }
};

// A team that is left out takes no shared memory. Each team's starts on a cache line.
template <class Team, class Shared, bool kIsThere = (Team::kThreads > 0)>
struct SharedIfAny {};
template <class Team, class Shared>
struct SharedIfAny<Team, Shared, true> {
  union {
    Shared own;
    char lines[round_up(sizeof(Shared), kCacheLineBytes)];
  };
};

// Calls work(its shared memory) if `warp` is of the team and that has a part in this launch, and
// says whether it did.
template <class Team, class Shared, class Work>
__device__ inline bool as_team(int warp, Shared& shared, const Part& part, Work work) {
  if constexpr (Team::kThreads > 0) {
    if (Team::has_warp(warp) && part.runs()) {
      work(shared.own);
      return true;
    }
  }
  return false;
}
