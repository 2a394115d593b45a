// How the decode kernel moves through memory: tile by tile, fetching the next while it uses one.
#pragma once

#include "cpu/kernels/scattered.h"

namespace kvx::KVX_ISA {

inline constexpr int kTile = 16;

// Where the task's first head is in each of a tile's slots. A short tile repeats its last slot.
struct Tile {
  const std::byte* slots[kTile];
  const float* scales[kTile];

  // The scales of the tokens from `first` on, each in kCopies lanes.
  template <int kCopies, int kCount = kLanes / kCopies>
  KVX_INLINE Floats token_scales(int head, int first) const {
    if constexpr (kCount == 1) {
      return splat(scales[first][head]);
    } else {
      return shuffle<Blend<kCount / 2 * kCopies, 0>>(
          token_scales<kCopies, kCount / 2>(head, first),
          token_scales<kCopies, kCount / 2>(head, first + kCount / 2));
    }
  }
};

// The tile of keys or values that is in use, and the one ahead of it.
class TileStream {
 public:
  TileStream(const StoredRows& stored, const cpu::Task& task, int64_t first_token)
      : stored_(stored), task_(task), walk_(stored, *task.segment, first_token) {}

  const Tile& current() const { return *current_; }
  const Tile& ahead() const { return *ahead_; }

  // The tile that was ahead becomes current, and the next `count` tokens are ahead.
  void advance(int count) {
    std::swap(current_, ahead_);
    if (count == 0) return;
    for (int t = 0; t < count; ++t, walk_.advance()) {
      ahead_->slots[t] = walk_.codes() + task_.first_head * stored_.head_stride;
      if (!stored_.has_token_scales()) continue;
      ahead_->scales[t] = walk_.scales() + task_.first_head;
      if (stored_.is_scattered) continue;
      prefetch(reinterpret_cast<const std::byte*>(ahead_->scales[t]), task_.heads * sizeof(float));
    }
    for (int t = count; t < kTile; ++t) {
      ahead_->slots[t] = ahead_->slots[count - 1];
      ahead_->scales[t] = ahead_->scales[count - 1];
    }
  }

 private:
  const StoredRows& stored_;
  const cpu::Task& task_;
  SlotWalk walk_;
  Tile tiles_[2] = {};
  Tile* current_ = tiles_;
  Tile* ahead_ = tiles_ + 1;
};

// Prefetches the tile ahead at the pace of the work on the current one. Without it, memory stands
// idle while the CPU computes, and decoding takes twice as long. It follows four runs of addresses
// at once, each half of the keys and of the values, which is up to 10% faster than one.
class Lookahead {
 public:
  // `work` is what the calls of `pace` for one tile add up to.
  Lookahead(const AttendJob& job, int heads, int64_t work, ScatteredPrefetch& scattered)
      : scattered_(scattered.token_lines() > 0 ? &scattered : nullptr),
        steps_per_token_(ceil_div(std::max(reach(job.keys, heads), reach(job.values, heads)), 64)),
        keys_(job.keys, heads, steps_per_token_),
        values_(job.values, heads, steps_per_token_),
        full_rate_(ceil_div(steps_per_tile() << kStepBits, work)) {}

  // Starts on the tiles to prefetch next.
  void aim(Range tokens, const Tile& keys, const Tile& values) {
    if (scattered_) {
      scattered_->aim(tokens);
    } else {
      keys_.aim(keys);
      values_.aim(values);
      steps_left_ = steps_per_token_;
    }
    rate_ = full_rate_;
    credit_ = 0;
  }
  void stop() {
    rate_ = 0;
    credit_ = 0;
  }

  // Prefetches the share of the tile ahead that this much work has earned.
  KVX_INLINE void pace(int work) {
    credit_ += work * rate_;
    int64_t steps = credit_ >> kStepBits;
    credit_ &= (1 << kStepBits) - 1;
    while (steps > steps_left_) [[unlikely]] {
      if (scattered_) return fetch_scattered(steps);
      fetch(steps_left_);
      steps -= std::exchange(steps_left_, steps_per_token_);
      keys_.at += keys_.skip;
      values_.at += values_.skip;
    }
    steps_left_ -= steps;
    fetch(steps);
  }

 private:
  // credit_ and the rates count steps in fixed point, with this many bits of fraction.
  static constexpr int kStepBits = 16;

  // For scattered tokens, a step is one line.
  int64_t steps_per_tile() const {
    return scattered_ ? kTile * scattered_->token_lines() : kTile / 2 * steps_per_token_;
  }

  [[gnu::noinline]] void fetch_scattered(int64_t steps) { scattered_->fetch(steps); }

  KVX_INLINE void fetch(int64_t steps) {
    // The copies stay in registers.
    Runs keys = keys_;
    Runs values = values_;
    KVX_PRAGMA(GCC unroll 1)
    for (; steps > 0; --steps) {
      keys.step();
      values.step();
    }
    keys_.at = keys.at;
    values_.at = values.at;
  }

  // The bytes of a slot that the task reads, and a line more where they may straddle one.
  static int64_t reach(const StoredRows& stored, int heads) {
    const int64_t bytes =
        (heads - 1) * stored.head_stride + info(stored.format).row_bytes(stored.dim);
    return bytes == stored.slot_stride || bytes % 64 == 0 ? bytes : bytes + 64;
  }

  // The two runs of addresses in a tile's keys or values. Each half of a tile is taken to lie in
  // one block. A wrong address only wastes a fetch.
  struct Runs {
    Runs(const StoredRows& stored, int heads, int64_t steps)
        : stride(ceil_div(reach(stored, heads), steps)),
          skip(stored.slot_stride - steps * stride) {}

    void aim(const Tile& tile) {
      at = reinterpret_cast<uintptr_t>(tile.slots[0]);
      second_half = tile.slots[kTile / 2] - tile.slots[0];
    }
    KVX_INLINE void step() {
      prefetch(reinterpret_cast<const std::byte*>(at), 1);
      prefetch(reinterpret_cast<const std::byte*>(at + second_half), 1);
      at += stride;
      // Without this, the compiler works out the last value of `at` with a multiplication.
      asm("" : "+r"(at));
    }

    const int64_t stride;  // of one step
    const int64_t skip;    // from the end of a slot's steps to the next slot
    uintptr_t at = 0;
    int64_t second_half = 0;
  };

  ScatteredPrefetch* const scattered_;  // or null, and then it follows the runs
  const int64_t steps_per_token_;
  Runs keys_, values_;
  const int64_t full_rate_;
  int64_t rate_ = 0;  // steps for each unit of work
  int64_t credit_ = 0;
  int64_t steps_left_ = 0;  // in the current slot
};

}  // namespace kvx::KVX_ISA
