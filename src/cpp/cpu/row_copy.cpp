#include "cpu/row_copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "base/host_tensor.h"
#include "base/threads.h"

namespace kvx::cpu {
namespace {

// A job of this size would only flush the CPU's caches, so its writes bypass them.
constexpr int64_t kLeastUncachedBytes = 4 << 20;
constexpr int64_t kCacheLineBytes = 64;

// Writes whole cache lines past the caches, so that they need not be read first. That is faster for
// scattered rows than memcpy, which cannot know how many more will follow.
void copy_uncached(std::byte* to, const std::byte* from, int64_t bytes,
                   [[maybe_unused]] int64_t prefetch_distance) {
  int64_t done = 0;
#ifdef __SSE2__
  const int64_t before_first_line = -reinterpret_cast<uintptr_t>(to) % kCacheLineBytes;
  done = std::min(before_first_line, bytes);
  if (done > 0) std::memcpy(to, from, done);
  for (; bytes - done >= kCacheLineBytes; done += kCacheLineBytes) {
    __builtin_prefetch(from + done + prefetch_distance);
    auto* const target = reinterpret_cast<__m128i*>(to + done);
    const auto* const source = reinterpret_cast<const __m128i*>(from + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

// Makes the writes of copy_uncached visible to other threads.
void finish_uncached_copies() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Copies one pair's rows, in the longest runs of bytes that are contiguous on both sides.
class RowCopier {
 public:
  RowCopier(const RowPair& pair, bool is_large_job)
      : to_(*pair.to.tensor), from_(*pair.from.tensor), axes_(to_.ndim - pair.to.row_axes) {
    for (; run_axes_ < axes_; ++run_axes_) {
      const int64_t size = to_.shape[to_.ndim - 1 - run_axes_];
      const bool continues_run =
          stride(to_, run_axes_) == run_bytes_ && stride(from_, run_axes_) == run_bytes_;
      if (size != 1 && !continues_run) break;
      run_bytes_ *= size;
    }
    is_uncached_ = is_large_job && run_bytes_ >= 4 * kCacheLineBytes;
  }

  // Scattered rows give the CPU's prefetcher nothing to follow, so this also fetches the next row.
  void copy_row(std::byte* to, const std::byte* from, const std::byte* next_to,
                const std::byte* next_from) {
    constexpr int64_t kMostPrefetchedBytes = 4096;
    prefetch_distance_ = next_from - from;
    if (!is_uncached_) {
      const int64_t bytes = std::min(run_bytes_, kMostPrefetchedBytes);
      for (int64_t at = 0; at < bytes; at += kCacheLineBytes) {
        __builtin_prefetch(next_from + at);
        __builtin_prefetch(next_to + at, /*for writing*/ 1);
      }
    }
    copy_last_axes(to, from, axes_);
  }

 private:
  // Returns the stride in bytes of an axis, where the last one is 0.
  static int64_t stride(const Tensor& tensor, int from_end) {
    return tensor.strides[tensor.ndim - 1 - from_end] * tensor.dtype.bytes();
  }

  void copy_last_axes(std::byte* to, const std::byte* from, int axes) const {
    if (axes > run_axes_) {
      for (int64_t i = 0; i < to_.shape[to_.ndim - axes]; ++i) {
        copy_last_axes(to + i * stride(to_, axes - 1), from + i * stride(from_, axes - 1),
                       axes - 1);
      }
    } else if (is_uncached_) {
      copy_uncached(to, from, run_bytes_, prefetch_distance_);
    } else {
      std::memcpy(to, from, run_bytes_);
    }
  }

  const Tensor& to_;
  const Tensor& from_;
  const int axes_;    // of one row
  int run_axes_ = 0;  // the last of those, which make one run
  int64_t run_bytes_ = to_.dtype.bytes();
  bool is_uncached_ = false;
  int64_t prefetch_distance_ = 0;
};

int64_t bytes_in_row(const RowTensor& rows) {
  if (rows.rows() == 0) return 0;
  return rows.tensor->size() / rows.rows() * rows.tensor->dtype.bytes();
}

void copy_pair(const RowPair& pair, std::span<const RowMove> moves, bool is_large_job) {
  if (bytes_in_row(pair.to) == 0) return;
  RowCopier copier(pair, is_large_job);
  const int64_t last = std::ssize(moves) - 1;
  for (int64_t i = 0; i <= last; ++i) {
    // Translating an address takes longer than copying a row, so that starts several rows ahead.
    const RowMove far_ahead = moves[std::min(i + 6, last)];
    __builtin_prefetch(pair.from.row(far_ahead.from), /*for writing*/ 0, /*locality*/ 2);
    const RowMove next = moves[std::min(i + 1, last)];
    copier.copy_row(pair.to.row(moves[i].to), pair.from.row(moves[i].from), pair.to.row(next.to),
                    pair.from.row(next.from));
  }
  if (is_large_job) finish_uncached_copies();
}

// Returns memory for `count` rows like those of the pool.
Tensor allocate_rows(const RowTensor& pool, int64_t count) {
  Tensor like = *pool.tensor;
  like.shape[0] = count;
  if (pool.row_axes == 2) like.shape[1] = 1;
  return allocate_host(like);
}

}  // namespace

void copy_rows(std::span<const RowPair> pairs, std::span<const RowMove> moves) noexcept {
  const int64_t count = std::ssize(moves);
  int64_t bytes = 0;
  for (const RowPair& pair : pairs) bytes += bytes_in_row(pair.to) * count;
  if (bytes == 0) return;
  const int threads = threads_for(bytes / kBytesPerThread);
  const int64_t shares = threads > 1 ? std::min<int64_t>(count, 4 * threads) : 1;
  parallel_for(std::ssize(pairs) * shares, threads, [&](int64_t task, int) {
    const int64_t share = task % shares;
    const int64_t begin = count * share / shares;
    const int64_t end = count * (share + 1) / shares;
    copy_pair(pairs[task / shares], moves.subspan(begin, end - begin),
              bytes >= kLeastUncachedBytes);
  });
}

void move_rows(std::span<const RowTensor> pools, std::vector<RowMove> moves) {
  const RowSet written = keep_last_moves(moves);
  std::erase_if(moves, [](RowMove move) { return move.to == move.from; });
  // A move whose source is also written becomes two: a save to a spare row, and a restore from it.
  const auto needs_spare_row = [&](RowMove move) { return written.contains(move.from); };
  std::vector<RowMove> saves;
  std::vector<RowMove> restores;
  for (const RowMove move : moves) {
    if (!needs_spare_row(move)) continue;
    const int64_t spare_row = std::ssize(saves);
    saves.push_back({.to = spare_row, .from = move.from});
    restores.push_back({.to = move.to, .from = spare_row});
  }
  if (!saves.empty()) std::erase_if(moves, needs_spare_row);

  // The pairs point into `spares`, which therefore must not grow past this.
  std::vector<Tensor> spares;
  if (!saves.empty()) spares.reserve(pools.size());
  std::vector<RowPair> direct;
  std::vector<RowPair> saving;
  std::vector<RowPair> restoring;
  for (const RowTensor& pool : pools) {
    direct.push_back({.to = pool, .from = pool});
    if (saves.empty()) continue;
    spares.push_back(allocate_rows(pool, std::ssize(saves)));
    const RowTensor spare{.tensor = &spares.back(), .row_axes = pool.row_axes};
    saving.push_back({.to = spare, .from = pool});
    restoring.push_back({.to = pool, .from = spare});
  }
  copy_rows(saving, saves);
  copy_rows(direct, moves);
  copy_rows(restoring, restores);
}

}  // namespace kvx::cpu
