// Prefetches the rows of tokens that lie apart, which no CPU can foresee.
#pragma once

#include "cpu/kernels/task.h"

namespace kvx::KVX_ISA {

// It lists the cache lines of a tile's tokens, and a kernel fetches them in the course of its work.
// Centred rows are left out: they have so many lines that staging keeps memory busy by itself.
class ScatteredPrefetch {
 public:
  ScatteredPrefetch(const AttendJob& job, const cpu::Task& task, int tile, Arena& arena)
      : job_(job),
        task_(task),
        token_lines_(count_lines(job.keys) + count_lines(job.values)),
        lines_(
            arena.take<const std::byte*>(token_lines_ > 0 ? kHistory + tile * token_lines_ : 0)) {}

  // The lines of one token. It is 0 if there is nothing to do.
  int token_lines() const { return token_lines_; }

  // Starts on a tile's lines.
  [[gnu::noinline]] void aim(Range tile) {
    if (end_ == 0) {
      std::fill_n(lines_, kHistory, job_.keys.codes);
    } else {
      std::memmove(lines_, lines_ + end_ - kHistory, kHistory * sizeof *lines_);
    }
    const std::span slots(task_.segment->blocks + tile.begin,
                          std::min(tile.end, task_.end) - tile.begin);
    next_ = kHistory;
    end_ = kHistory;
    list(job_.keys, slots);
    list(job_.values, slots);
  }

  KVX_INLINE void fetch(int64_t count) {
    const std::byte* const* line = lines_ + next_;
    next_ = std::min(next_ + count, end_);
    KVX_PRAGMA(GCC unroll 1)
    for (const std::byte* const* const end = lines_ + next_; line < end; ++line) {
      __builtin_prefetch(line[0]);
#ifdef __x86_64__
      __builtin_prefetch(line[-kHistory]);
#endif
    }
  }

 private:
  static constexpr int kLine = 64;
  // A Zen 3 seems to drop prefetches while many are under way, so a line is asked for again so many
  // lines later. That takes up to an eighth off a step.
  static constexpr int kHistory = 12;

  static int64_t row_bytes(const StoredRows& stored) {
    return info(stored.format).row_bytes(stored.dim);
  }

  static int count_code_lines(const StoredRows& stored) {
    const int64_t bytes = row_bytes(stored);
    const bool may_straddle = bytes % kLine != 0 && kLine % bytes != 0;
    return static_cast<int>(ceil_div(bytes, kLine) + may_straddle);
  }

  static int count_lines(const StoredRows& stored) {
    if (!stored.is_scattered || stored.is_centred()) return 0;
    return count_code_lines(stored) + stored.has_token_scales();
  }

  void list(const StoredRows& stored, std::span<const int32_t> slots) {
    if (stored.is_centred()) return;
    const std::byte* const row = stored.codes + task_.first_head * stored.head_stride;
    const int64_t last_byte = row_bytes(stored) - 1;
    for (int64_t line = 0, count = count_code_lines(stored); line < count; ++line) {
      list_line(row + std::min(line * kLine, last_byte), stored.block_stride, slots);
    }
    if (!stored.has_token_scales()) return;
    list_line(stored.scales + task_.first_head, stored.scale_block_stride * sizeof(float), slots);
  }

  // With factors of 32 bits, which hold any slot's size, the compiler vectorizes the loop.
  [[gnu::noinline]] void list_line(const void* first, uint32_t stride,
                                   std::span<const int32_t> slots) {
    const std::byte** __restrict line = lines_ + end_;
    end_ += std::ssize(slots);
    for (const uint32_t slot : slots)
      *line++ = static_cast<const std::byte*>(first) + uint64_t{slot} * stride;
  }

  const AttendJob& job_;
  const cpu::Task& task_;
  const int token_lines_;
  const std::byte** const lines_;  // the last of the tile before, and then [line of a token][token]
  int64_t next_ = 0;
  int64_t end_ = 0;
};

}  // namespace kvx::KVX_ISA
