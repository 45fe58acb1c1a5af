// A network that is as unkind as NVSHMEM's specification allows.
//
// A put is cut into pieces. Each is read from its source at one random time and delivered at a
// later one. The only order is that of a fence, towards each peer; only a quiet completes anything.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

class Network {
 public:
  Network(int ranks, std::mt19937_64& random)
      : fences_(ranks, std::vector<long>(ranks)), random_(random) {}

  void put(int rank, int peer, char* to, const char* from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
      const size_t size = std::min(bytes - done, 1 + random_() % bytes);
      packets_.push_back(
          {rank, peer, fences_[rank][peer], issued_++, to + done, from + done, size});
      done += size;
    }
  }

  void put_signal(int rank, int peer, unsigned long long* flag, unsigned long long value,
                  bool add) {
    Packet packet{rank, peer, fences_[rank][peer], issued_++, reinterpret_cast<char*>(flag)};
    packet.signal = value;
    packet.adds = add;
    packets_.push_back(packet);
  }

  // Towards all peers, if `peer` is negative.
  void fence(int rank, int peer) {
    for (int other = 0; other < int(fences_.size()); ++other) {
      fences_[rank][other] += peer < 0 || other == peer;
    }
  }

  long issued() const { return issued_; }
  bool is_idle() const { return packets_.empty(); }

  // Whether all that `rank` issued before that point has arrived.
  bool has_delivered(int rank, long point) const {
    return std::none_of(packets_.begin(), packets_.end(),
                        [&](const Packet& p) { return p.rank == rank && p.number < point; });
  }

  // Reads or delivers one packet. Returns the flag if that was a signal.
  const unsigned long long* advance() {
    auto packet = packets_.begin() + random_() % packets_.size();
    for (auto other = packets_.begin(); other != packets_.end(); ++other) {
      const bool same_path = other->rank == packet->rank && other->peer == packet->peer;
      if (same_path && other->fences < packet->fences) packet = other;
    }
    if (packet->from) {
      packet->data.assign(packet->from, packet->from + packet->bytes);
      packet->from = nullptr;
      return nullptr;
    }
    unsigned long long* flag = nullptr;
    if (packet->bytes) {
      std::memcpy(packet->to, packet->data.data(), packet->bytes);
    } else {
      flag = reinterpret_cast<unsigned long long*>(packet->to);
      *flag = packet->signal + (packet->adds ? *flag : 0);
    }
    packets_.erase(packet);
    return flag;
  }

 private:
  struct Packet {
    int rank, peer;
    long fences;  // That the rank had issued towards the peer before this.
    long number;
    char* to;
    const char* from = nullptr;  // Until it has been read.
    size_t bytes = 0;            // 0 for a signal.
    std::vector<char> data;
    unsigned long long signal = 0;
    bool adds = false;
  };

  std::vector<Packet> packets_;
  std::vector<std::vector<long>> fences_;
  long issued_ = 0;
  std::mt19937_64& random_;
};
