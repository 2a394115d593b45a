// How the integer kernel keeps memory busy: it fetches the next tile while it uses one.
#pragma once

#include "cpu/kernels/scattered.h"

namespace kvx::KVX_ISA {

// Prefetches a list of ranges a few lines at a time, as a burst of requests would stall the CPU.
// Each loop of the kernel asks for its share of the lines that one bundle reads.
class TilePrefetch {
 public:
  // `shares` is about what the loops ask for in a tile of so many tokens.
  TilePrefetch(const AttendJob& job, const cpu::Task& task, int tokens, int shares, Arena& arena)
      : scattered_(job, task, tokens, arena),
        scattered_rate_(ceil_div(tokens * scattered_.token_lines() << kRateBits, shares)) {}

  // Starts on a tile. Unless its tokens are scattered, the caller then adds their ranges.
  void aim(Range tokens) {
    count_ = 0;
    next_range_ = 0;
    left_ = {};
    if (scattered_rate_ > 0) scattered_.aim(tokens);
  }

  // A range that starts within or just after the one before it extends that one.
  KVX_INLINE void add(const void* start, int64_t bytes) {
    const uintptr_t begin = reinterpret_cast<uintptr_t>(start) / kLine * kLine;
    const uintptr_t end = round_up(reinterpret_cast<uintptr_t>(start) + bytes, kLine);
    if (count_ > 0 && begin >= ranges_[count_ - 1].begin && begin <= ranges_[count_ - 1].end) {
      ranges_[count_ - 1].end = std::max(end, ranges_[count_ - 1].end);
    } else {
      ranges_[count_++] = {begin, end};
    }
  }

  template <int kLines>
  KVX_INLINE void fetch() {
    const uintptr_t at = left_.begin;
    if (at + kLines * kLine > left_.end) [[unlikely]] {
      if (scattered_rate_ > 0) {
        scattered_.fetch((kLines * scattered_rate_ + (1 << kRateBits) - 1) >> kRateBits);
      } else if (at < left_.end || next_range_ < count_) {
        fetch_across_ranges(kLines);
      }
      return;
    }
    left_.begin = at + kLines * kLine;
    KVX_UNROLL
    for (int i = 0; i < kLines; ++i) fetch_line(at + i * kLine);
  }

 private:
  static constexpr uintptr_t kLine = 64;
  static constexpr int kRateBits = 4;  // of fraction
  // A tile has codes and scales, of keys and of values, for each of 32 tokens.
  static constexpr int kMostRanges = 4 * 32;

  struct Addresses {
    uintptr_t begin = 0;
    uintptr_t end = 0;
  };

  KVX_INLINE static void fetch_line(uintptr_t at) {
    prefetch(reinterpret_cast<const std::byte*>(at), 1);
  }

  KVX_INLINE void fetch_across_ranges(int lines) {
    KVX_PRAGMA(GCC unroll 1)
    for (; lines > 0; --lines, left_.begin += kLine) {
      if (left_.begin == left_.end) {
        if (next_range_ == count_) return;
        left_ = ranges_[next_range_++];
      }
      fetch_line(left_.begin);
    }
  }

  Addresses left_;  // of the current range
  int64_t next_range_ = 0;
  int64_t count_ = 0;
  ScatteredPrefetch scattered_;
  const int64_t scattered_rate_;  // its lines for each that a loop asks for
  Addresses ranges_[kMostRanges];
};

}  // namespace kvx::KVX_ISA
