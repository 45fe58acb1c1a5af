// How a stage's tokens are shared out among its teams, one in each block.
#pragma once

#include "protocol/call.cuh"

// With RDMA peers the tokens of a wave are counted, so that the last one can be followed by the
// put. With masks those of the first wave are, so that a header says that all of a short call is
// there.
constexpr bool kCountsWaves = kHasNetwork || kMasks;

// A few tokens. When there are fewer tokens than blocks, several jobs each take a share of one.
struct Job {
  Run tokens;
  int share;
  int log2_shares;  // A power of two, since a division takes as long as a load.
  bool is_last;     // Known to be the last of its team.

  // It can be empty.
  __device__ Run share_of(int count) const {
    return Run{0, count}.part(share, (count + (1 << log2_shares) - 1) >> log2_shares);
  }
};

// What a stage has to do.
struct Work {
  Part part;
  int tokens;
  bool is_long;     // Some rank's tokens take turns in the ring.
  int most_tokens;  // In one job.
  int most_shares;
  int fewest_shares = 1;
};

// No block may wait for one that has not started, which the GPU may have no room for.
enum class Dealing {
  kFixed,    // Job n is block n's. Nothing waits for these jobs inside this launch.
  kCovered,  // The same, but blocks that are done also do the jobs of any that start late.
  kInOrder,  // Teams take the next job from a work counter, so the earliest is always under way.
};

// The jobs of a piece of work, by number. Making them reads no memory.
template <class Team>
struct Jobs {
  __device__ Jobs(const Call& call, const Work& work, Dealing dealing)
      : call_(call),
        dealing_(dealing),
        tokens_{work.part.begin, max(work.part.begin, min(work.part.end, work.tokens))} {
    const u32 blocks = gridDim.x;
    log2_shares_ = clamp(floor_log2(blocks) - ceil_log2(max(tokens_.size(), 1)),
                         ceil_log2(work.fewest_shares), ceil_log2(work.most_shares));
    if (work.is_long && work.part.is_endless()) {
      batch_ = call.step.batch;
    } else if (all_shares() > blocks) {
      batch_ = (all_shares() + blocks - 1) / blocks;
    }
    batch_ = min(batch_, work.most_tokens);
    // No job lies in two waves.
    while (kCountsWaves && kMaxTokens > kWindow && kWaveTokens % batch_ != 0) --batch_;
  }

  // The tokens of this team's first job, or none if it has yet to claim that.
  __device__ Run first_tokens() const {
    return dealing_ == Dealing::kInOrder ? Run{0, 0} : tokens_of(blockIdx.x);
  }

  // Calls do_job(job), which must hold a barrier of the team. `claimed` is in shared memory.
  template <class DoJob>
  __device__ void for_each(u32* counter, u32& claimed, DoJob do_job) const {
    bool is_claiming = dealing_ == Dealing::kInOrder;
#pragma unroll 1
    for (u32 number = blockIdx.x;; number += gridDim.x) {
      is_claiming |= dealing_ == Dealing::kCovered && !exists(number);
      if (is_claiming) {
        if (Team::thread() == Team::kThreads - 1) {
          const bool is_needed = dealing_ == Dealing::kInOrder || !have_all_started();
          claimed = is_needed ? atomicAdd(counter, 1u) : all_shares();
        }
        Team::sync();
        number = claimed;
      } else if (number != blockIdx.x && exists(number)) {
        Team::sync();
      }
      if (!exists(number)) return;
      const bool is_last = !is_claiming && !exists(number + gridDim.x);
      const int share = number & ((1 << log2_shares_) - 1);
      do_job(Job{tokens_of(number), share, log2_shares_, is_last});
    }
  }

 private:
  __device__ u32 all_shares() const { return tokens_.size() << log2_shares_; }
  __device__ Run tokens_of(u32 number) const {
    return tokens_.part(number >> log2_shares_, batch_);
  }
  __device__ bool exists(u32 number) const {
    return (number >> log2_shares_) * batch_ < u32(tokens_.size());
  }

  __device__ bool have_all_started() const {
#pragma unroll 1
    for (int looks = 0; looks <= ptx::kQuickLooks; ++looks) {
      if (ptx::load_relaxed_system(&call_.state().call) == call_.number) return true;
    }
    return false;
  }

  const Call& call_;
  Dealing dealing_;
  Run tokens_;
  int log2_shares_;
  int batch_ = 1;
};

// For a team that others wait for. A job that is done twice writes the same bytes twice, which is
// harmless unless it `is_counted` or waits.
__device__ inline Dealing dealing_of_senders(const Call& call, const Work& work, bool is_counted) {
  if (!work.part.is_endless()) return Dealing::kFixed;
  // Only a call's first launch counts the blocks that have started.
  return work.is_long || is_counted || !call.step.opens ? Dealing::kInOrder : Dealing::kCovered;
}

// Only credits make others wait for a receiver.
__device__ inline Dealing dealing_of_receivers(const Work& work) {
  return work.is_long && work.part.is_endless() ? Dealing::kInOrder : Dealing::kFixed;
}
