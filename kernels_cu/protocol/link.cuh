// The layout of a buffer: the state, the statistics, the links and the outboxes.
//
// A link joins two ranks, and has an end in each one's buffer. A rank only reads its own end, and
// only writes to the other. Call n uses half `n & 1` of it. plan/sizes.py has the same numbers.
#pragma once

#include "core/placement.cuh"
#include "protocol/state.cuh"

constexpr int kMaxTokens = given::kMaxTokens;
constexpr int kWindow = given::kWindow;  // The slots of a link. More tokens have to take turns.
constexpr int kMostWindow = given::kMostWindow;  // Of all shapes that share the buffer.
constexpr bool kMasks = given::kMasks;           // Whether ranks go on without one that is lost.
constexpr int kLinks = given::kLinks;  // One for each rank, then those that a relay needs.
constexpr int kHeaderBytes = given::kHeaderBytes;  // At the start of a mailbox.
// The header, and kWindow of the largest slots.
constexpr i64 kMailboxBytes = given::kMailboxBytes;

// Over RDMA tokens travel in waves, with one put each. One is under way while the next is packed.
constexpr int kWaveTokens = kMaxTokens <= kWindow ? kWindow : kWindow / 2;
constexpr int kWavesInFlight = kWindow / kWaveTokens;

struct Statistics {
  u64 wait_ns[2][kRanks];  // By phase and peer.
  u64 tokens_from[kRanks];
  u64 tokens_for[given::kCountedExperts];
};

// What a peer tells this rank about a whole call. A link has one set for P2P stores, and one for
// NVSHMEM's signals.
struct Notices {
  u64 header[2];   // A Call::header_word, once the mailbox's header is there.
  u64 held_up;     // 2 + the latest call in which the peer has waited for half a timeout.
  u64 abort;       // The peer's epoch, and a Loss if it will send nothing more in that.
  u64 next_epoch;  // With masks: 1 + the latest epoch in which the peer timed out on this rank.
};

// A cache line has one flag: stores to a line that many blocks poll take much longer.
struct alignas(kCacheLineBytes) SlotFlag {
  u64 word;
};

// The words that signal, at the start of one end of a link. Its two mailboxes follow.
struct Link {
  Notices p2p;
  Notices rdma;
  u64 wave_signals[2][2];  // By half and by the wave's parity. The header stands for wave 0.
  u64 wave_credits[2];
  // This rank's own counts, by the wave's parity. Whoever ends a wave zeroes them.
  u32 tokens_packed[2];
  u32 rows_packed[2];
  u32 tokens_read[2];
  u64 credits[kMostWindow];  // The token that the peer has last read from that slot of its end.
  // By half and slot: the stamped number of the slot's token, and its tag.
  SlotFlag flags[2][kMostWindow];
};

constexpr i64 kStatisticsOffset = round_up(sizeof(State), kCacheLineBytes);
constexpr i64 kLinksOffset = kStatisticsOffset + round_up(sizeof(Statistics), kCacheLineBytes);
constexpr i64 kMailboxOffset = round_up(sizeof(Link), kCacheLineBytes);
constexpr i64 kLinkBytes = kMailboxOffset + 2 * kMailboxBytes;
constexpr i64 kOutboxesOffset = kLinksOffset + kLinks * kLinkBytes;
constexpr i64 kOutboxesBytes = given::kBufferBytes - kOutboxesOffset;
static_assert(kStatisticsOffset == given::kStatisticsOffset &&
              kLinksOffset == given::kLinksOffset && kOutboxesOffset == given::kOutboxesOffset);

__device__ inline Link* link_in(char* buffer, int index) {
  return reinterpret_cast<Link*>(buffer + kLinksOffset + index * kLinkBytes);
}

__device__ inline char* mailbox_of(Link* link, int half) {
  return reinterpret_cast<char*>(link) + kMailboxOffset + half * kMailboxBytes;
}

// A token's tag says what a slot holds: 0 for nothing, else 1 + the first top-k choice that it is
// for. Sums are made in the order of the tags.
constexpr int kTagBits = 6;
constexpr int kTagMask = (1 << kTagBits) - 1;

// Where the slots of one kind of call lie in a mailbox. A slot is up to kMostRows of kRowBytes.
template <int kRowBytes, int kMostRows = 1>
struct Slots {
  static constexpr int kUnitBytes = kRowBytes;
  static constexpr int kMostUnits = kMostRows;
  static constexpr i64 kSlotBytes = i64(kRowBytes) * kMostRows;

  __device__ static i64 offset_of(int slot) { return kHeaderBytes + slot * kSlotBytes; }

  // A wave has no gaps. It starts with an index, which has each token's first row and its tag.
  static constexpr int kIndexBytes = round_up(kWaveTokens * sizeof(int), kCacheLineBytes);
  static constexpr i64 kWaveBytes = kIndexBytes + (kWaveTokens * kSlotBytes + kCacheLineBytes - 1) /
                                                      kCacheLineBytes * kCacheLineBytes;
  __device__ static i64 offset_of_wave(int wave) { return kHeaderBytes + wave % 2 * kWaveBytes; }

  static constexpr i64 kOutboxBytes = kHeaderBytes + kWavesInFlight * kWaveBytes;
  static_assert((kHasNetwork ? kOutboxBytes : kHeaderBytes + kWindow * kSlotBytes) <=
                kMailboxBytes);
};

// This rank's end of a link, as one call uses it.
struct End {
  Link* here = nullptr;  // Null if there is no such link.
  Link* there = nullptr;
  int peer = 0;    // The rank at the other end.
  int client = 0;  // Between a relay and a rank of its node: whose tokens these are. Else `peer`.
  int outbox = kNone;  // Over RDMA: where this rank packs its waves.

  __device__ bool is_rdma() const { return kHasNetwork && outbox != kNone; }
};
