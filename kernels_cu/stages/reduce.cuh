// Combine's receive: sums each token's replies in top-k order. A warp takes one piece of one token
// at a time.
#pragma once

#include "core/choices.cuh"
#include "format/weighted_sum.cuh"
#include "protocol/jobs.cuh"

using HomeSum = WeightedSum<given::kHomeSumUnits, given::kHomeSumRows>;

// The home side of a combine.
struct Sums {
  char* out;  // [rows, kRowBytes], as are the biases, which may be null.
  const char* bias;
  const char* second_bias;
  // Read only in an exact reduction, for the weights. Without ids, the dispatch's hold.
  Routing routing;
  int rows;
  int biases_only_tokens;  // Rows past the dispatch's tokens get no `bias`.

  __device__ void finish(HomeSum& sum, int token, bool is_token = true) const {
    const i64 offset = i64(token) * kRowBytes;
    if (bias && (is_token || !biases_only_tokens)) sum.add_row(bias + offset);
    if (second_bias) sum.add_row(second_bias + offset);
    sum.store_row(out + offset);
  }
};

// What comes back for one of a token's choices.
struct Reply {
  const char* row = nullptr;
  float weight = 1.0f;
  bool is_in_mailbox = true;
};

// Lane k of replies_to(token) is the reply to choice k. done(sum, token) takes each piece's sum.
// The last token is first: its replies came last, and so are the likeliest to be in the L2 cache.
template <class Team, bool kEvictFirst, class RepliesTo, class Done>
__device__ inline void reduce(Run tokens, Run pieces, RepliesTo replies_to, Done done) {
  int item = Team::warp();
#pragma unroll 1
  for (int token = tokens.end - 1; token >= tokens.begin; --token, item -= pieces.size()) {
    if (item >= pieces.size()) continue;
    const Reply reply = replies_to(token);
#pragma unroll 1
    for (; item < pieces.size(); item += Team::kWarps) {
      HomeSum sum(pieces.begin + item);
      sum.add_replies<kEvictFirst>(reply.row, reply.weight);
      done(sum, token);
      if constexpr (!kEvictFirst && !kRepliesAreFp8 && kRowBytes % kCacheLineBytes == 0) {
        // Jobs share a row only when rows are few, and then discards are not worth their time.
        if (pieces.size() < HomeSum::kPerRow) continue;
        discard_chunk<kRowBytes, HomeSum::kPieceBytes, kTopK>(
            reply.is_in_mailbox ? reply.row : nullptr, sum.index);
      }
    }
  }
}
