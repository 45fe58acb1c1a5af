// Background copies. Each happens either at once or as late as the kernel's waits and fences allow.
#pragma once

#include <cstring>
#include <deque>
#include <vector>

// A barrier and the load that it stands for.
struct BulkLoad {
  unsigned completed = 0;
  bool is_running = false;

  void start(char* to, const char* from, size_t bytes, bool at_once) {
    is_running = true;
    to_ = to;
    late_source_ = at_once ? nullptr : from;
    data_.assign(from, from + bytes);
    std::memset(to, 0xff, bytes);
  }

  void complete() {
    std::memcpy(to_, late_source_ ? late_source_ : data_.data(), data_.size());
    is_running = false;
    ++completed;
  }

 private:
  char* to_;
  const char* late_source_;
  std::vector<char> data_;
};

// One thread's late stores. Others see them only after a wait and then a fence, or the kernel's
// end.
class BulkStores {
 public:
  void start(char* to, const char* from, size_t bytes) { stores_.push_back({to, from, bytes}); }
  bool are_running() const { return completed_ < stores_.size(); }

  void read_sources() {
    for (; read_ < stores_.size(); ++read_) {
      Store& store = stores_[read_];
      store.data.assign(store.from, store.from + store.bytes);
    }
  }

  void complete() {
    read_sources();
    completed_ = stores_.size();
  }

  void show_completed() {
    for (size_t i = 0; i < completed_; ++i) {
      std::memcpy(stores_[i].to, stores_[i].data.data(), stores_[i].bytes);
    }
    stores_.erase(stores_.begin(), stores_.begin() + completed_);
    read_ -= completed_;
    completed_ = 0;
  }

 private:
  struct Store {
    char* to;
    const char* from;
    size_t bytes;
    std::vector<char> data;
  };

  std::vector<Store> stores_;
  size_t read_ = 0, completed_ = 0;
};

// One thread's copies of vectors to shared memory. Their places hold garbage until they are
// awaited.
class VectorCopies {
 public:
  // Zeros, for a null source.
  void start(void* to, const void* from) {
    std::memset(to, 0xff, kBytes);
    copies_.push_back({to, from, groups_});
  }

  void end_group() { ++groups_; }
  bool are_running() const { return !copies_.empty(); }

  void complete(int latest_groups_left) {
    for (; are_running() && copies_[0].group < groups_ - latest_groups_left; copies_.pop_front()) {
      const Copy& copy = copies_[0];
      copy.from ? std::memcpy(copy.to, copy.from, kBytes) : std::memset(copy.to, 0, kBytes);
    }
  }

 private:
  static constexpr size_t kBytes = 16;

  struct Copy {
    void* to;
    const void* from;
    long group;
  };

  std::deque<Copy> copies_;
  long groups_ = 0;
};
