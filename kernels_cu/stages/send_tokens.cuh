// Dispatch's send: writes each token once to every link that leads to one of its experts. A warp
// takes one chunk of one token at a time.
#pragma once

#include "format/blocks.cuh"
#include "protocol/consumer.cuh"
#include "protocol/ends.cuh"
#include "protocol/producer.cuh"
#include "stages/direct_rows.cuh"

constexpr int kInputBytes = given::kInputBytes;  // A row of x.

// A dispatch's input.
struct Tokens {
  const char* x;       // [rows, kInputBytes]
  const char* scales;  // [rows, kScaleBytes], unless the codec makes them.
  GlobalScale global_scale;
  Routing routing;
  GivenCounts counts;  // If given, the headers carry these in place of the tally's.
  int are_numbered;    // number_tokens.cu has already put the positions in the handle.
  int keep_repeats;    // In the rank layout: an expert that is named twice is not merged.
};

template <class Team, class Codec>
struct SendTokens {
  using Outgoing = Batch<Team, HomeEnds::kMost>;

  struct Shared {
    typename Codec::Shared codec;
    typename Outgoing::Cells cells;
    DirectRows direct_rows;
    u32 claimed;
    bool has_come[kRanks];
  };

  __device__ SendTokens(const Call& call, Shared& shared, const Tokens& tokens,
                        const Targets& targets, const Numbering& numbering)
      : call_(call),
        shared_(shared),
        tokens_(tokens),
        targets_(targets),
        numbering_(numbering),
        producer_{call, {call, numbering.num_tokens}},
        codec_(shared.codec, tokens.global_scale) {}

  // begin(team, start_loads) waits for the previous kernel, calls start_loads(), and learns the
  // call's number: see dispatch.cu.
  template <class Begin>
  __device__ void run(Begin begin) {
    prefetch();
    const HomeEnds& ends = producer_.ends;
    const bool is_long = Call::is_long(ends.tokens);
    const auto sharing = is_long ? Sharing::kNever : Sharing::kIfBlocksAreIdle;
    const Work work{call_.step.sent,       ends.tokens, is_long,
                    Outgoing::kMostTokens, ends.size(), sharing};
    const auto jobs = jobs_of_senders<Team>(call_.step, work, kCountsWaves || kDirect);
    // From the far end of the team, since its first warps find the slots.
    const u32 first_item = Team::kWarps - 1 - Team::warp();
    bool is_started = jobs.first.tokens.size() > 0;
    begin(Team{}, [&] { start(jobs.first.tokens, first_item); });

    bool knows_rows = false;
    jobs.for_each(call_, &WorkCounters::sending, shared_.claimed, [&](const Job& job) {
      if (!is_started) start(job.tokens, first_item);
      if constexpr (kDirect) {
        if (!knows_rows) find_rows();
      }
      send(job, first_item);
      is_started = false;
      knows_rows = true;
    });
  }

 private:
  static constexpr bool kHasGivenScales = !Codec::kMakesScales && kScaleBytes > 0;
  // The metadata is a part of its own, so that no row waits for its prefix sums.
  static constexpr int kParts = Codec::kChunks + 1;
  using GivenScales = Piece<kHasGivenScales ? kScaleBytes : 1, 1>;

  __device__ void prefetch() const {
    if (tokens_.are_numbered) return;
    const int rows = tokens_.routing.ids.rows;
    if (kHasGivenScales) Team::prefetch(tokens_.scales, rows * kScaleBytes);
    // The TMA asks for a whole row at once by itself.
    if (!Codec::kUsesTma) Team::prefetch(tokens_.x, rows * kInputBytes);
  }

  // A direct dispatch needs all ranks' headers before it sends: their counts place its rows, and
  // each also says that its rank's result may be overwritten.
  __device__ void find_rows() const {
    const Consumer<Team, TokenSlots, HomeEnds, false> headers{call_, producer_.ends,
                                                              shared_.has_come};
    headers.await_headers(false);
    if constexpr (Codec::kUsesTma) ptx::fence_bulk_copies();
    // Without one rank's counts this block would misplace its rows at all others.
    bool misses_one = false;
    for_each_lane<kRanks>(kRanks, [&](int rank) { misses_one |= !shared_.has_come[rank]; });
    Team::template for_each<kRanks>(lanes_where(misses_one) ? kRanks : 0, [&](int rank) {
      if (rank != call_.self.rank) give_up(call_, producer_.ends[rank], kCutOff);
    });
    shared_.direct_rows.template build<Team>(targets_, call_.self.rank, headers);
  }

  __device__ int link_for(int expert) const {
    return expert == kNone ? kNone : producer_.ends.link_to(rank_of(expert));
  }

  // An item is one part of one token: a chunk of its row, or its metadata. `start` loads it,
  // `prepare` encodes it and `finish` stores it. Only that last step needs the slots, so the
  // barrier after `reserve` comes just before a warp's first.
  __device__ void send(const Job& job, u32 item) {
    const Outgoing batch{job.tokens, job.share, shared_.cells};
    producer_.reserve(batch, [&](int token, int link) {
      return Cell{nullptr, numbering_.tag(token, experts_of(producer_.ends.ranks_behind(link)))};
    });
    // Of the jobs that share a token, only the one with link 0 writes its choices to the handle.
    const bool records = job.share.has(0);
    bool has_slots = false;
#pragma unroll 1
    do {
      const int token = job.tokens.begin + item / kParts;
      if (token < job.tokens.end) prepare(token, item % kParts, records);
      if (!has_slots) Team::sync();
      has_slots = true;
      if (token < job.tokens.end) finish(batch, token, item % kParts);
      item += Team::kWarps;
    } while (start(job.tokens, item));
    codec_.precede_release();
    producer_.publish(batch);
  }

  // Starts the item's loads, and says whether there is such an item.
  __device__ bool start(Run tokens, u32 item) {
    const int token = tokens.begin + item / kParts, part = item % kParts;
    if (token >= tokens.end) return false;
    if (part < Codec::kChunks) {
      codec_.start(tokens_.x + i64(token) * kInputBytes, part);
    } else {
      if (!tokens_.are_numbered)
        choice_.weight = tokens_.routing.weight(token * kTopK + min(lane_id(), kTopK - 1));
      if (kHasGivenScales) scales_.load(tokens_.scales + i64(token) * kScaleBytes, 0);
    }
    return true;
  }

  // Lane k holds the token's choice number k.
  __device__ void prepare(int token, int part, bool records) {
    const int k = lane_id();
    if (k < kTopK && (kDirect || part == Codec::kChunks))
      choice_ = numbering_.choice(token, k, choice_.weight);
    if (part < Codec::kChunks) return codec_.encode();
    if (records && !tokens_.are_numbered && k < kTopK)
      choice_.record(numbering_.handle, token * kTopK + k);
    travelling_ = as_it_travels(choice_);
  }

  __device__ void finish(const Outgoing& batch, int token, int part) {
    const int k = lane_id();
    if (k < kTopK && !kDirect) choice_.expert = numbering_.expert(token, k);
    // A token crosses a link once, however many experts it meets there.
    const Cell cell = batch.at(token, link_for(choice_.expert));
    char* slot = cell.tag == k + 1 ? cell.slot : nullptr;
    char* payload = slot;
    char* scales = slot ? slot + kScalesOffset : nullptr;
    if constexpr (kDirect) {
      const int row =
          shared_.direct_rows.row_to_fill(targets_.layout, choice_, cell.slot != nullptr);
      char* result = row == kNone ? nullptr : shared_.direct_rows.results[rank_of(choice_.expert)];
      payload = result ? result + i64(row) * kPayloadBytes : nullptr;
      if (!kScalesInSlot)
        scales = result ? result + targets_.scales_offset + i64(row) * kScaleBytes : nullptr;
    }
    // A slot is about to be read. A result's rows make way in the L2 cache, as a receiver's do.
    if (part < Codec::kChunks) return codec_.template finish<kDirect>(payload, scales, part);

    if (slot && !kForwards) metadata_in(slot).ordinals[0] = choice_.ordinal;
    for_each_address(slot, [&](char* to) {
      if (k < kTopK) metadata_in(to).choices[k] = to == cell.slot ? travelling_ : Choice{};
      if (k < kTopK && kForwards) metadata_in(to).ordinals[k] = choice_.ordinal;
    });
#pragma unroll 1
    for (int index = 0; kHasGivenScales && index < GivenScales::kPerRow; ++index) {
      if (index > 0) scales_.load(tokens_.scales + i64(token) * kScaleBytes, index);
      for_each_address(scales, [&](char* to) { scales_.store(to, index); });
    }
  }

  // An expert that is named twice gets the sum of the weights, at its first mention.
  __device__ Choice as_it_travels(const Numbered& choice) const {
    const u32 mentions = lanes_sharing(tokens_.keep_repeats ? lane_id() : choice.expert);
    const bool is_first = first_lane(mentions) == lane_id();
    float weight = choice.weight;
#pragma unroll 1
    for (u32 repeats = lanes_where(choice.expert != kNone && !is_first); repeats;
         repeats = without_first(repeats)) {
      const float repeated = from_lane(choice.weight, first_lane(repeats));
      if (mentions >> first_lane(repeats) & 1) weight += repeated;
    }
    if (choice.expert == kNone || !is_first) return {};
    return Choice::of(choice.expert - first_expert_behind(rank_of(choice.expert)), choice.position,
                      weight);
  }

  const Call& call_;
  Shared& shared_;
  const Tokens& tokens_;
  const Targets& targets_;
  const Numbering& numbering_;
  const Producer<Team, TokenSlots, HomeEnds, Codec::kUsesTma> producer_;
  Codec codec_;
  GivenScales scales_ = {};
  Numbered choice_;
  Choice travelling_;
};
