// How a stage's tokens are shared out among its teams, one in each block.
#pragma once

#include "protocol/call.cuh"

// With RDMA peers the tokens of a wave are counted, so that the last one can be followed by the
// put. With masks those of the first wave are, so that a header says that all of a short call is
// there.
constexpr bool kCountsWaves = kHasNetwork || kMasks;

// What a team does at a time: a few tokens. With fewer tokens than blocks, several jobs each take a
// share of one token.
struct Job {
  Run tokens;
  Run share;     // Of the work's `width`. It can be empty.
  bool is_long;  // As in its Work.
  bool is_last;  // Known to be the last of its team.
};

// When a token's `width` is split among several jobs.
enum class Sharing { kNever, kIfBlocksAreIdle, kAlways };

// What a stage has to do.
struct Work {
  Part part;
  int tokens;
  bool is_long;     // Some rank's tokens take turns in the ring.
  int most_tokens;  // In one job.
  int width;        // A token's links, or the pieces of its row.
  Sharing sharing;
};

// How jobs get to blocks. No block may wait for one that has not started, which the GPU may have no
// room for.
enum class Dealing {
  kFixed,    // Job n is block n's. Nothing waits for these jobs inside this launch.
  kCovered,  // The same, but blocks that are done claim all jobs anew if one has yet to start.
  kInOrder,  // Teams take the next job from a work counter, so the earliest is always under way.
};

// The jobs of a piece of work, by number. Making them reads no memory, so a stage can do that while
// the previous kernel still runs, for the number of tokens that it expects.
template <class Team>
struct Jobs {
  Job first;  // This team's. It has no tokens if there is none, or if it has yet to be claimed.

  __device__ Jobs(const Step& step, const Work& work, Dealing dealing)
      : dealing_(dealing),
        tokens_{work.part.begin, max(work.part.begin, min(work.part.end, work.tokens))},
        work_(work) {
    const u32 blocks = gridDim.x;
    const int most_shares = work.sharing == Sharing::kNever ? 0 : ceil_log2(work.width);
    log2_shares_ = clamp(floor_log2(blocks) - ceil_log2(max(tokens_.size(), 1)),
                         work.sharing == Sharing::kAlways ? most_shares : 0, most_shares);
    if (work.is_long && work.part.runs_to_end()) {
      batch_ = step.batch;
    } else if (all_shares() > blocks) {
      batch_ = (all_shares() + blocks - 1) / blocks;
    }
    batch_ = min(batch_, work.most_tokens);
    // No job lies in two waves.
    while (kCountsWaves && kMaxTokens > kWindow && kWaveTokens % batch_ != 0) --batch_;

    first = job_at(blockIdx.x, false);
    if (dealing == Dealing::kInOrder) first.tokens.end = first.tokens.begin;
  }

  // Whether jobs that were made for a guessed number of tokens will do for the real one. In a short
  // call a guess that is too high will, unless half the jobs would be empty.
  __device__ bool suit(int tokens) const {
    const int expected = work_.tokens;
    return tokens == expected || (!work_.is_long && tokens < expected && 2 * tokens > expected);
  }

  // Calls do_job(job), which must hold a barrier of the team. `claimed` is in shared memory.
  template <class DoJob>
  __device__ void for_each(const Call& call, u32 WorkCounters::* counter, u32& claimed,
                           DoJob do_job) const {
    bool is_claiming = dealing_ == Dealing::kInOrder;
    Job job = first;
#pragma unroll 1
    for (u32 number = blockIdx.x;; job = job_at(number, is_claiming)) {
      if (job.tokens.size() > 0) do_job(job);
      number += gridDim.x;
      is_claiming |= dealing_ == Dealing::kCovered && !exists(number);
      if (is_claiming) {
        if (Team::thread() == Team::kThreads - 1) {
          const bool is_needed = dealing_ == Dealing::kInOrder || !have_all_started(call);
          claimed = is_needed ? atomicAdd(&(call.work().*counter), 1u) : all_shares();
        }
        Team::sync();
        number = claimed;
      } else if (exists(number)) {
        Team::sync();
      }
      if (!exists(number)) return;
    }
  }

 private:
  __device__ u32 all_shares() const { return tokens_.size() << log2_shares_; }
  __device__ bool exists(u32 number) const {
    return (number >> log2_shares_) * batch_ < u32(tokens_.size());
  }

  __device__ Job job_at(u32 number, bool is_claimed) const {
    const int last_share = (1 << log2_shares_) - 1;
    return {
        tokens_.part(number >> log2_shares_, batch_),
        Run{0, work_.width}.part(number & last_share, (work_.width + last_share) >> log2_shares_),
        work_.is_long, !is_claimed && !exists(number + gridDim.x)};
  }

  __device__ static bool have_all_started(const Call& call) {
#pragma unroll 1
    for (int looks = 0; looks <= ptx::kQuickLooks; ++looks) {
      if (ptx::load_relaxed_system(&call.state().call) == call.number) return true;
    }
    return false;
  }

  Dealing dealing_;
  Run tokens_;
  Work work_;
  int log2_shares_;  // A power of two, since a division takes as long as a load.
  int batch_ = 1;
};

// For a team that others wait for. Dealing::kCovered may do a job twice, which is harmless unless
// the job waits, or adds to a count as a wave's do. Callers say so with `is_counted`.
template <class Team>
__device__ inline Jobs<Team> jobs_of_senders(const Step& step, const Work& work, bool is_counted) {
  // Only a call's first launch counts the blocks that have started.
  const bool can_cover = !work.is_long && !is_counted && step.opens;
  const auto dealing = can_cover ? Dealing::kCovered : Dealing::kInOrder;
  return {step, work, work.part.runs_to_end() ? dealing : Dealing::kFixed};
}

// Only credits make others wait for a receiver.
template <class Team>
__device__ inline Jobs<Team> jobs_of_receivers(const Step& step, const Work& work) {
  return {step, work,
          work.is_long && work.part.runs_to_end() ? Dealing::kInOrder : Dealing::kFixed};
}

// The headers for so many links, which go with a call's first part.
template <class Team>
__device__ inline Jobs<Team> header_jobs(const Step& step, const Part& part, int links) {
  const Part once = part.begin > 0 ? Part{0, 0} : Part{0, max(part.end, 1)};
  const Work work{once, 1, false, 1, links, Sharing::kIfBlocksAreIdle};
  return jobs_of_senders<Team>(step, work, kCountsWaves);
}
