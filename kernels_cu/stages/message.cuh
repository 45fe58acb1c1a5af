// A dispatch's messages: a header for each rank, then a slot for each token.
#pragma once

#include "core/tally.cuh"
#include "protocol/link.cuh"

constexpr int kPayloadBytes = given::kPayloadBytes;  // A token's row, as it travels.
constexpr int kScaleBytes = given::kScaleBytes;      // Its scales.
// In a direct dispatch the sender writes the row to its place in the result, and perhaps the
// scales.
constexpr bool kDirect = given::kDirect;
constexpr bool kScalesInSlot = given::kScalesInSlot;

// What a source tells a rank of its tokens. A relay gets one for each rank of its node.
struct Header {
  int num_tokens;  // All that the source has, for whichever rank.
  int num_slots;   // Those for this rank. With padding, bits from kSlotBits up have its top-k.
  int tokens_per_expert[kMostLocalExperts];
};

constexpr int kSlotsField = 1, kFirstCountField = 2;
constexpr int kSlotBits = 24;

__device__ inline u32 slots_in(u32 field) {
  return kPadsChoices ? field % (1 << kSlotBits) : field;
}
__device__ inline int columns_in(u32 field) { return min(field >> kSlotBits, u32(kTopK)); }

// In a direct dispatch every rank lays out every result. So there the counts go on past the
// receiver's own experts, through all bins, and wrap around.
constexpr int kDirectHeaderBytes = (kFirstCountField + kBins) * sizeof(int);

__device__ inline int field_of_bin(int receiver, int bin) {
  const int first = first_expert_of(receiver);
  return kFirstCountField + bin - first + (bin < first ? kBins : 0);
}

// Experts are numbered from the first that a link can lead to: a rank's, or with relays a node's.
__device__ inline int first_expert_behind(int rank) {
  return first_expert_of(given::kForwards ? ranks_on_node_of(rank).begin : rank);
}

// One of a token's top-k choices.
struct alignas(8) Choice {
  static constexpr int kPositionBits = 18;
  static_assert(kMaxTokens <= 1 << kPositionBits && kExperts < 1 << (32 - kPositionBits));

  u32 packed = 0;
  float weight = 0.0f;

  __device__ static Choice of(int expert, int position, float weight) {
    return {u32(expert + 1) << kPositionBits | position, weight};
  }
  __device__ static Choice load(const Choice& in_slot) {
    const u64 both = ptx::load_early(reinterpret_cast<const u64*>(&in_slot));
    return {u32(both), __uint_as_float(both >> 32)};
  }
  // kNone if it takes another link, or is a repeat that was merged into an earlier choice.
  __device__ int expert() const { return int(packed >> kPositionBits) - 1; }
  // Among the sender's tokens for that expert.
  __device__ int position() const { return packed & ((1 << kPositionBits) - 1); }
};

// The routing that follows a token's row in its slot. It is the same for all ranks of a node, so a
// relay passes a slot on as it is.
struct TokenMetadata {
  Choice choices[kTopK];
  // The token's number among the sender's tokens for the receiving rank. A forwarded slot serves
  // several ranks, so it has that number for each choice's.
  int ordinals[given::kForwards ? kTopK : 1];

  __device__ int ordinal(int tag) const {
    return ptx::load_early(&ordinals[given::kForwards ? tag - 1 : 0]);
  }
};

// A slot holds the payload, the scales and the metadata, less what a direct dispatch puts in place.
constexpr int kScalesOffset = kDirect ? 0 : round_up(kPayloadBytes, sizeof(Vector));
constexpr int kMetadataOffset =
    round_up(kScalesOffset + (kScalesInSlot ? kScaleBytes : 0), sizeof(Vector));
constexpr int kFilledSlotBytes = round_up(kMetadataOffset + sizeof(TokenMetadata), sizeof(Vector));
using TokenSlots = Slots<round_up(kFilledSlotBytes, kCacheLineBytes)>;

static_assert(TokenSlots::kSlotBytes == given::kSlotBytes);
static_assert((kDirect ? kDirectHeaderBytes
                       : sizeof(Header) * (given::kForwards ? kRanksPerNode : 1)) <= kHeaderBytes);

__device__ inline TokenMetadata& metadata_in(char* slot) {
  return *reinterpret_cast<TokenMetadata*>(slot + kMetadataOffset);
}
