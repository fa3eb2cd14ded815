// Finds accesses to the same bytes that no barrier orders, in shared and in global memory.
//
// Blocks run one after another, and warps in turn, so the result of a race is the same every time.
// It shows only in the history that is kept here: each place's last write, and its reads since.

#ifndef KEEL_TESTS_SIM_PTX_RACES_H_
#define KEEL_TESTS_SIM_PTX_RACES_H_

#include <array>
#include <cstdint>
#include <unordered_map>

namespace keel::sim {

enum class Use : uint8_t { kRead, kWrite, kAtomic, kAsyncWrite };

struct Visit {
  uint32_t time = 0;
  uint16_t thread = 0;
  uint8_t bytes = 0;  // A bit for each byte of the place.
  // Atomic, volatile, relaxed, acquire or release. Two such accesses do not race.
  bool strong = false;
};

struct History {
  Visit write, read;
};

// The barriers of one launch. Shuffles and votes order no memory, as in CUDA. Nothing orders two
// blocks: fences are not modelled, so blocks may share only what they access strongly.
class Barriers {
 public:
  void StartBlock() { block_started_ = block_synced_ = ++now_; }
  void SyncBlock() { block_synced_ = ++now_; }
  void SyncWarp(int warp) { warp_synced_[warp] = ++now_; }

  Visit Now(int thread, uint8_t bytes, bool strong) const {
    return {now_, static_cast<uint16_t>(thread), bytes, strong};
  }

  // Adds `visit` to the history. Returns what it races with, or null.
  const char* Record(History& history, const Visit& visit, bool writes) const {
    if (Races(history.write, visit)) return Describe(history.write, visit, true);
    if (!writes) {
      AddReader(history.read, visit);
    } else if (Races(history.read, visit)) {
      return Describe(history.read, visit, false);
    } else {
      history.write = visit;
    }
    return nullptr;
  }

 private:
  // Stand for several threads: of warp w if kSomeLanes + 32 w, or of several warps.
  static constexpr uint16_t kSomeLanes = 1024, kSomeWarps = 2048;

  static bool SameWarp(const Visit& earlier, const Visit& visit) {
    return earlier.thread != kSomeWarps && earlier.thread % kSomeLanes / 32 == visit.thread / 32;
  }

  bool Ordered(const Visit& earlier, const Visit& visit) const {
    if (earlier.time < block_started_) return false;
    if (earlier.time < block_synced_ || earlier.thread == visit.thread) return true;
    return SameWarp(earlier, visit) && earlier.time < warp_synced_[visit.thread / 32];
  }

  bool Races(const Visit& earlier, const Visit& visit) const {
    return (earlier.bytes & visit.bytes) != 0 && !(earlier.strong && visit.strong) &&
           !Ordered(earlier, visit);
  }

  void AddReader(Visit& readers, const Visit& visit) const {
    if (readers.bytes != visit.bytes || Ordered(readers, visit)) {
      readers = visit;
      return;
    }
    readers.strong &= visit.strong;
    if (readers.time < block_started_) return;  // Every later write races with that read.
    readers.thread = SameWarp(readers, visit) ? kSomeLanes + visit.thread / 32 * 32 : kSomeWarps;
    readers.time = now_;
  }

  const char* Describe(const Visit& earlier, const Visit& visit, bool wrote) const;

  uint32_t now_ = 0, block_started_ = 0, block_synced_ = 0;
  std::array<uint32_t, 32> warp_synced_ = {};
};

// The history of the global memory that one launch has touched, for each two bytes.
class GlobalHistory {
 public:
  // Throws a Violation at a race. The bytes lie within one aligned 16.
  void Record(const Barriers& barriers, int thread, uint64_t address, int bytes, Use use,
              bool strong);

 private:
  static constexpr uint64_t kPageBytes = 512;
  using Page = std::array<History, kPageBytes / 2>;

  std::unordered_map<uint64_t, Page> pages_;
  uint64_t recent_number_ = ~uint64_t{0};
  Page* recent_ = nullptr;
};

}  // namespace keel::sim

#endif  // KEEL_TESTS_SIM_PTX_RACES_H_
