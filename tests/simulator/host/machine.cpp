// The scheduler: ranks with a stream each, whose blocks, warps and threads it interleaves.
//
// The warp with the highest priority runs until it blocks or its priority is drawn again. So some
// warps, and for some seeds whole ranks or the network, stand still for very long.

#include "machine.h"

#include <csignal>
#include <memory>
#include <numeric>
#include <utility>

#include "network.h"
#include "threads.h"

namespace {

// Fibers are slow to make, so finished ones serve later runs.
std::vector<std::unique_ptr<Thread>> spare_threads;

constexpr size_t kMostWatched = 8;

class Machine {
 public:
  Machine(u64 seed, const Heap* heaps, int ranks, bool clock_runs, Stall stall)
      : random_(seed),
        network_(ranks, random_),
        heaps_(heaps),
        ranks_(ranks),
        clock_runs_(clock_runs),
        stall_(stall) {
    calm_ = 2 << (3 * (random_() % 4));
    rank_weight_ = random_() % 2 * 4;
    network_priority_ = draw_with_rank();
    for (Rank& rank : ranks_) rank.priority = draw();
  }

  // Until nothing can run. Returns what went wrong, or nothing.
  std::string run(const Operation* operations, int count) {
    for (int i = 0; i < count; ++i) ranks_[operations[i].rank].stream.push_back(&operations[i]);
    for (Rank& rank : ranks_) start_blocks(rank);
    while (failure_.empty()) {
      Warp* warp = best_warp();
      if (!network_.is_idle() && (!warp || network_priority_ > priority_of(*warp))) {
        advance_network();
      } else if (warp) {
        run_warp(*warp);
      } else if (!wake_anyone()) {
        break;
      }
    }
    return failure_;
  }

  // Every thread that waits for a flag looks at the clock again.
  void set_clock(u64 now) {
    now_ = now;
    wake_all_sleepers();
  }

  const std::vector<Rank>& ranks() const { return ranks_; }

  // ---- These run on a simulated thread.

  [[noreturn]] void run_thread() {
    for (Machine* machine = this;; machine = current) machine->run_kernel();
  }

  void step() {
    if (random_() % calm_ != 0) return;
    thread_->warp->ready.push_back(thread_);
    preempted_ = true;
    leave(Waiting::kNot);
  }

  const u64* meet_warp(sim::Collective kind, u64 value) {
    Warp& warp = *thread_->warp;
    if (warp.met++ == 0) warp.kind = kind;
    if (warp.kind != kind) fail("the lanes of a warp are in different collectives");
    warp.brought[thread_->index % 32] = value;
    leave(Waiting::kForWarp);
    return warp.shared;
  }

  void arrive_at_barrier(int barrier, int threads) {
    if (++thread_->warp->block->met[barrier] < threads) return;
    full_barrier_ = barrier;
    // The scheduler opens the barrier before this thread can fill another.
    thread_->warp->ready.push_back(thread_);
    leave(Waiting::kNot);
  }

  void meet_at_barrier(int barrier, int threads) {
    thread_->barrier = barrier;
    if (++thread_->warp->block->met[barrier] == threads) full_barrier_ = barrier;
    leave(Waiting::kForBlock);
  }

  u64 peek(const u64* word) {
    step();
    auto& watched = thread_->watched;
    std::erase_if(watched, [&](const auto& one) { return one.first == word; });
    if (watched.size() == kMostWatched) watched.pop_front();
    return watched.emplace_back(word, *word).second;
  }

  void signal(u64* flag, u64 value) {
    step();
    *flag = value;
    wake_sleepers_on(flag);
    step();
  }

  void wake_sleepers_on(const u64* word) {
    const auto [first, last] = sleepers_.equal_range(word);
    for (auto entry = first; entry != last; ++entry) entry->second.wake_up();
    sleepers_.erase(first, last);
  }

  u64 clock() const { return now_; }

  void note_swap() {
    ++swaps_;
    wake_all_sleepers();
  }

  void sleep() {
    if (std::exchange(thread_->swaps_seen, swaps_) == swaps_ && !has_news(*thread_)) {
      for (const auto& [word, value] : thread_->watched) {
        sleepers_.emplace(word, Sleeper{thread_, thread_->naps});
      }
      leave(Waiting::kForFlag);
    }
    thread_->watched.clear();
  }

  void put(void* to, const void* from, size_t bytes, int peer) {
    step();
    if (!in_heap(from, bytes, rank())) fail("a put's source is not in symmetric memory");
    network_.put(rank(), peer, at_peer(to, bytes, peer), static_cast<const char*>(from), bytes);
  }

  void put_signal(u64* flag, u64 value, bool add, int peer) {
    step();
    network_.put_signal(rank(), peer, reinterpret_cast<u64*>(at_peer(flag, 8, peer)), value, add);
  }

  void fence(int peer) { network_.fence(rank(), peer); }

  void quiet() {
    thread_->quiet_point = network_.issued();
    if (network_.has_delivered(rank(), thread_->quiet_point)) return;
    quieting_.push_back(thread_);
    leave(Waiting::kForQuiet);
  }

  void fail(const std::string& what) {
    failure_ = where(*thread_) + ": " + what;
    leave(Waiting::kNot);
  }

  Block& block_in_cluster(unsigned place) {
    const Block& own = *thread_->warp->block;
    const unsigned index = own.index - own.index % own.kernel->cluster_blocks + place;
    auto& blocks = ranks_[rank()].blocks;
    const auto found = std::ranges::find(blocks, index, &Block::index);
    if (place >= own.kernel->cluster_blocks || found == blocks.end())
      fail("block " + std::to_string(place) + " of its cluster is not running");
    return *found;
  }

  Thread& thread() const { return *thread_; }
  bool coin() { return random_() % 2; }

  static inline Machine* current;

 private:
  int rank() const { return thread_->warp->block->kernel->rank; }

  void run_kernel() {
    Block& block = *thread_->warp->block;
    block.kernel->entry(block.kernel->from);
    if (thread_->stores.are_running()) fail("the thread ended before its bulk stores");
    if (thread_->copies.are_running()) fail("the thread ended before its copies");
    thread_->stores.show_completed();
    --thread_->warp->live;
    --block.live;
    leave(Waiting::kDone);
  }

  void leave(Waiting reason) {
    thread_->waiting = reason;
    thread_->fiber.switch_to(scheduler_);
  }

  bool in_heap(const void* address, size_t bytes, int rank) const {
    const char* start = static_cast<const char*>(address);
    return start >= heaps_[rank].start && start + bytes <= heaps_[rank].start + heaps_[rank].bytes;
  }

  char* at_peer(void* address, size_t bytes, int peer) {
    if (peer < 0 || peer >= int(ranks_.size())) fail("there is no rank " + std::to_string(peer));
    if (!in_heap(address, bytes, rank())) fail("a put's target is not in symmetric memory");
    return heaps_[peer].start + (static_cast<char*>(address) - heaps_[rank()].start);
  }

  // ---- These run on the scheduler's own stack.

  double draw() { return (random_() >> 11) * 0x1p-53; }
  double draw_with_rank() { return draw() + rank_weight_ * draw(); }

  double priority_of(const Warp& warp) const {
    return warp.priority + rank_weight_ * ranks_[warp.block->kernel->rank].priority;
  }

  bool is_stalled(int rank) const {
    return rank == stall_.rank && stall_.after_turns <= 0 && now_ < stall_.until_ns;
  }

  Warp* best_warp() {
    Warp* best = nullptr;
    for (Rank& rank : ranks_) {
      if (is_stalled(&rank - ranks_.data())) continue;
      for (Block& block : rank.blocks) {
        for (Warp& warp : block.warps) {
          if (!warp.ready.empty() && (!best || priority_of(warp) > priority_of(*best)))
            best = &warp;
        }
      }
    }
    return best;
  }

  void run_warp(Warp& warp) {
    Block& block = *warp.block;
    Rank& rank = ranks_[block.kernel->rank];
    stall_.after_turns -= block.kernel->rank == stall_.rank;
    char* shared = block.kernel->shared;
    std::copy(block.shared.begin(), block.shared.end(), shared);
    for (preempted_ = false; !preempted_ && !warp.ready.empty() && failure_.empty();) {
      std::swap(warp.ready[random_() % warp.ready.size()], warp.ready.back());
      thread_ = warp.ready.back();
      warp.ready.pop_back();
      sim::place = {{thread_->index},
                    {block.index},
                    {unsigned(block.kernel->blocks)},
                    {unsigned(block.kernel->threads)}};
      scheduler_.switch_to(thread_->fiber);

      if (warp.met > 0 && warp.met == warp.live) {
        std::copy(warp.brought, warp.brought + 32, warp.shared);
        std::fill(warp.brought, warp.brought + 32, 0);
        warp.met = 0;
        release(warp, Waiting::kForWarp);
        preempted_ |= random_() % calm_ == 0;
      }
      if (full_barrier_ >= 0) {
        for (Warp& each : block.warps) {
          for (Thread* thread : each.threads) {
            if (thread->waiting == Waiting::kForBlock && thread->barrier == full_barrier_)
              wake(thread);
          }
        }
        block.met[std::exchange(full_barrier_, -1)] = 0;
        preempted_ = true;
      }
    }
    std::copy_n(shared, block.shared.size(), block.shared.begin());
    warp.priority = draw();
    if (random_() % 256 == 0) rank.priority = draw();
    if (random_() % 256 == 0) network_priority_ = draw_with_rank();
    if (block.live == 0) retire(rank, block);
  }

  static void wake(Thread* thread) {
    thread->waiting = Waiting::kNot;
    thread->warp->ready.push_back(thread);
  }

  static void release(Warp& warp, Waiting reason) {
    for (Thread* thread : warp.threads) {
      if (thread->waiting == reason) wake(thread);
    }
  }

  // A thread has an entry for each word that it watches, and the first to wake it ends them all.
  struct Sleeper {
    Thread* thread;
    u64 nap;

    bool is_asleep() const { return thread->naps == nap; }
    void wake_up() const {
      if (!is_asleep()) return;
      ++thread->naps;
      wake(thread);
    }
  };

  static bool has_news(const Thread& thread) {
    return std::ranges::any_of(thread.watched,
                               [](const auto& one) { return *one.first != one.second; });
  }

  // In an order that no address decides, so that a seed repeats.
  template <class Predicate>
  bool wake_sleepers_if(Predicate is_chosen) {
    std::erase_if(sleepers_, [](const auto& entry) { return !entry.second.is_asleep(); });
    bool has_woken = false;
    for (Rank& rank : ranks_) {
      for (Block& block : rank.blocks) {
        for (Warp& warp : block.warps) {
          for (Thread* thread : warp.threads) {
            if (thread->waiting != Waiting::kForFlag || !is_chosen(*thread)) continue;
            Sleeper{thread, thread->naps}.wake_up();
            has_woken = true;
          }
        }
      }
    }
    return has_woken;
  }

  void wake_all_sleepers() {
    wake_sleepers_if([](const Thread&) { return true; });
    sleepers_.clear();
  }

  // When nothing can run: a word was changed by a plain store, or else time passes.
  bool wake_anyone() {
    if (wake_sleepers_if(has_news)) return true;
    if (sleepers_.empty() && stall_.rank >= 0) {
      stall_.rank = -1;
      return true;
    }
    if (!clock_runs_ || sleepers_.empty()) return false;
    set_clock(now_ + 1'000'000'000);
    return true;
  }

  void advance_network() {
    if (const u64* flag = network_.advance()) wake_sleepers_on(flag);
    std::erase_if(quieting_, [&](Thread* thread) {
      if (!network_.has_delivered(thread->warp->block->kernel->rank, thread->quiet_point))
        return false;
      wake(thread);
      return true;
    });
    if (random_() % calm_ == 0) network_priority_ = draw_with_rank();
  }

  // Clusters start in any order, and perhaps only one at a time.
  void start_blocks(Rank& rank) {
    while (rank.blocks.empty() && rank.unstarted.empty() && !rank.stream.empty()) {
      const Operation& next = *rank.stream.front();
      if (next.entry) {
        rank.unstarted.resize(next.blocks / next.cluster_blocks);
        std::iota(rank.unstarted.begin(), rank.unstarted.end(), 0);
        std::shuffle(rank.unstarted.begin(), rank.unstarted.end(), random_);
        rank.room = 1 + random_() % (2 * next.blocks);
      } else {
        if (next.bytes) std::memcpy(next.to, next.from, next.bytes);
        rank.stream.pop_front();
      }
    }
    for (; !rank.unstarted.empty() && rank.blocks.size() < rank.room; rank.unstarted.pop_back()) {
      const Operation& kernel = *rank.stream.front();
      const unsigned first = rank.unstarted.back() * kernel.cluster_blocks;
      for (int place = 0; place < kernel.cluster_blocks; ++place)
        start_block(rank.blocks.emplace_back(), kernel, first + place);
    }
  }

  void start_block(Block& block, const Operation& kernel, unsigned index) {
    block.kernel = &kernel;
    block.index = index;
    block.live = kernel.threads;
    // Shared memory starts with whatever was there.
    block.shared.assign(kernel.shared_bytes, coin());
    block.dynamic_shared.assign(kernel.dynamic_shared_bytes, coin());
    block.warps.resize(kernel.threads / 32);
    for (int i = 0; i < kernel.threads; ++i) {
      if (spare_threads.empty()) spare_threads.push_back(std::make_unique<Thread>());
      Thread* thread = spare_threads.back().get();
      threads_[thread] = std::move(spare_threads.back());
      spare_threads.pop_back();
      Warp& warp = block.warps[i / 32];
      warp.block = &block;
      warp.priority = draw();
      warp.threads.push_back(thread);
      thread->warp = &warp;
      thread->index = i;
      thread->watched.clear();
      thread->swaps_seen = swaps_;
      wake(thread);
    }
  }

  void retire(Rank& rank, Block& block) {
    for (Warp& warp : block.warps) {
      for (Thread* thread : warp.threads) {
        spare_threads.push_back(std::move(threads_.extract(thread).mapped()));
      }
    }
    rank.blocks.remove_if([&](const Block& each) { return &each == &block; });
    if (rank.blocks.empty() && rank.unstarted.empty()) rank.stream.pop_front();
    start_blocks(rank);
  }

  std::mt19937_64 random_;
  Network network_;
  const Heap* heaps_;
  std::vector<Rank> ranks_;
  bool clock_runs_;  // Otherwise a wait that cannot end is a deadlock, and not a timeout.
  Stall stall_;
  u64 calm_;  // A step preempts its warp once in so many times.
  double rank_weight_, network_priority_;
  u64 now_ = 1;

  Fiber scheduler_;
  Thread* thread_ = nullptr;
  bool preempted_ = false;
  std::map<Thread*, std::unique_ptr<Thread>> threads_;
  std::multimap<const u64*, Sleeper> sleepers_;
  u64 swaps_ = 0;
  int full_barrier_ = -1;
  std::vector<Thread*> quieting_;
  std::string failure_;
};

}  // namespace

static void run_threads() { Machine::current->run_thread(); }

namespace sim {

Place place;

const u64* meet_warp(Collective kind, u64 value) {
  return Machine::current->meet_warp(kind, value);
}
void meet_at_barrier(int barrier, int threads) {
  Machine::current->meet_at_barrier(barrier, threads);
}
void arrive_at_barrier(int barrier, int threads) {
  Machine::current->arrive_at_barrier(barrier, threads);
}
void step() { Machine::current->step(); }
u64 peek(const u64* word) { return Machine::current->peek(word); }
u64 poll(const u64* flag) { return peek(Machine::current->thread().flag = flag); }
void signal(u64* flag, u64 value) { Machine::current->signal(flag, value); }
u64 clock() { return Machine::current->clock(); }
void sleep() { Machine::current->sleep(); }
void note_swap() { Machine::current->note_swap(); }
void wake_sleepers_on(const u64* word) { Machine::current->wake_sleepers_on(word); }
void fence(int peer) { Machine::current->fence(peer); }
void quiet() { Machine::current->quiet(); }

void put(void* to, const void* from, unsigned long bytes, int peer) {
  Machine::current->put(to, from, bytes, peer);
}

void put_signal(u64* flag, u64 value, bool add, int peer) {
  Machine::current->put_signal(flag, value, add, peer);
}

char* dynamic_shared() { return Machine::current->thread().warp->block->dynamic_shared.data(); }

void* in_cluster(unsigned block, void* shared) {
  char* theirs = Machine::current->block_in_cluster(block).dynamic_shared.data();
  return theirs + (static_cast<char*>(shared) - dynamic_shared());
}

void meet_cluster() {
  Block& own = *Machine::current->thread().warp->block;
  const u64 all = own.kernel->cluster_blocks * own.kernel->threads;
  const u64 end = own.met_in_cluster / all * all + all;
  for (int place = 0; place < own.kernel->cluster_blocks; ++place) {
    u64& met = Machine::current->block_in_cluster(place).met_in_cluster;
    if (++met == end) wake_sleepers_on(&met);
  }
  while (poll(&own.met_in_cluster) < end) sleep();
}

void init_bulk_barrier(u64* barrier) {
  *barrier = 0;
  Machine::current->thread().warp->block->loads[barrier] = {};
}

static BulkLoad& load_of(const u64* barrier) {
  auto& loads = Machine::current->thread().warp->block->loads;
  if (!loads.contains(barrier) || *barrier) Machine::current->fail("a bulk barrier is not set up");
  return loads[barrier];
}

static void require_vectors(const char* to, const char* from, unsigned bytes) {
  if ((u64(to) | u64(from) | bytes) % 16) Machine::current->fail("a bulk copy is misaligned");
}

void start_bulk_load(char* to, const char* from, unsigned bytes, u64* barrier) {
  step();
  require_vectors(to, from, bytes);
  if (load_of(barrier).is_running) Machine::current->fail("two bulk loads share a barrier");
  load_of(barrier).start(to, from, bytes, Machine::current->coin());
}

void await_bulk_load(u64* barrier, unsigned parity) {
  meet_warp(Collective::kBulkLoad, 0);
  BulkLoad& load = load_of(barrier);
  if (load.completed % 2 != parity) return;
  if (!load.is_running) Machine::current->fail("a wait for a bulk load that nobody started");
  load.complete();
}

void start_bulk_store(char* to, const char* from, unsigned bytes) {
  step();
  require_vectors(to, from, bytes);
  if (Machine::current->coin()) return Machine::current->thread().stores.start(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void await_bulk_reads() { Machine::current->thread().stores.read_sources(); }
void await_bulk_stores() { Machine::current->thread().stores.complete(); }
void fence_bulk_copies() { Machine::current->thread().stores.show_completed(); }

void start_vector_copy(void* to, const void* from) {
  Machine::current->thread().copies.start(to, from);
}
void end_copy_group() { Machine::current->thread().copies.end_group(); }
void await_copy_groups(int latest_left) { Machine::current->thread().copies.complete(latest_left); }

}  // namespace sim

// ---- What machine.py calls.

extern "C" {

void* new_machine(u64 seed, const Heap* heaps, int ranks, bool clock_runs, const Stall* stall) {
  return new Machine(seed, heaps, ranks, clock_runs, *stall);
}

void delete_machine(void* machine) { delete static_cast<Machine*>(machine); }
void set_clock(void* machine, u64 now) { static_cast<Machine*>(machine)->set_clock(now); }

bool is_busy(void* machine, int rank) {
  return !static_cast<Machine*>(machine)->ranks()[rank].stream.empty();
}

// What went wrong, or an empty string. With `must_end`, a wait that remains is a deadlock.
const char* run_machine(void* machine, const Operation* operations, int count, bool must_end) {
  static std::string report;
  Machine::current = static_cast<Machine*>(machine);
  // A wild address ends the run with a report, like any other failure.
  struct sigaction on_fault = {}, before;
  on_fault.sa_handler = [](int) { Machine::current->fail("an invalid address"); };
  on_fault.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &on_fault, &before);
  report = Machine::current->run(operations, count);
  sigaction(SIGSEGV, &before, nullptr);
  if (report.empty() && must_end) report = describe_waits(Machine::current->ranks());
  return report.c_str();
}
}
