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

// A job this large would only flush the CPU's caches.
constexpr int64_t kStreamingBytes = 4 << 20;

// Writes whole lines past the caches, so that they need not be read first. That is faster for
// scattered rows than memcpy, which cannot know how many more will follow. It prefetches what lies
// `ahead` of the source.
void stream(std::byte* to, const std::byte* from, int64_t bytes, [[maybe_unused]] int64_t ahead) {
#ifdef __SSE2__
  const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  if (head > 0) std::memcpy(to, from, head);
  for (to += head, from += head, bytes -= head; bytes >= 64; to += 64, from += 64, bytes -= 64) {
    __builtin_prefetch(from + ahead);
    for (int i = 0; i < 4; ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
    }
  }
#endif
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void finish_streams() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Copies rows in the longest runs that are contiguous on both sides.
class RowCopier {
 public:
  RowCopier(const RowPair& pair, bool large)
      : to_(*pair.to.tensor), from_(*pair.from.tensor), axes_(to_.ndim - pair.to.row_axes) {
    for (; run_axes_ < axes_; ++run_axes_) {
      const int64_t size = to_.shape[to_.ndim - 1 - run_axes_];
      if (size != 1 && (stride(to_, run_axes_) != run_ || stride(from_, run_axes_) != run_)) break;
      run_ *= size;
    }
    streams_ = large && run_ >= 256;
  }

  // Scattered rows give the CPU's own prefetcher nothing to follow, so this fetches a later pair.
  void copy(std::byte* to, const std::byte* from, const std::byte* later_to,
            const std::byte* later_from) {
    ahead_ = later_from - from;
    for (int64_t at = 0; !streams_ && at < std::min<int64_t>(run_, 4096); at += 64) {
      __builtin_prefetch(later_from + at);
      __builtin_prefetch(later_to + at, 1);
    }
    copy(to, from, axes_);
  }

 private:
  static int64_t stride(const Tensor& tensor, int from_end) {
    return tensor.strides[tensor.ndim - 1 - from_end] * tensor.dtype.bytes();
  }

  void copy(std::byte* to, const std::byte* from, int axes) const {
    if (axes == run_axes_ && streams_) return stream(to, from, run_, ahead_);
    if (axes == run_axes_) return static_cast<void>(std::memcpy(to, from, run_));
    for (int64_t i = 0; i < to_.shape[to_.ndim - axes]; ++i) {
      copy(to + i * stride(to_, axes - 1), from + i * stride(from_, axes - 1), axes - 1);
    }
  }

  const Tensor &to_, &from_;
  const int axes_;
  int run_axes_ = 0;
  bool streams_ = false;
  int64_t ahead_ = 0;
  int64_t run_ = to_.dtype.bytes();
};

int64_t bytes_in_row(const RowTensor& rows) {
  return rows.rows() ? rows.tensor->size() / rows.rows() * rows.tensor->dtype.bytes() : 0;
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
    const RowPair& pair = pairs[task / shares];
    if (bytes_in_row(pair.to) == 0) return;
    RowCopier copier(pair, bytes >= kStreamingBytes);
    const int64_t share = task % shares, end = count * (share + 1) / shares;
    for (int64_t i = count * share / shares; i < end; ++i) {
      // Address translation takes longer than a row does, so it starts earlier still.
      const RowMove far = moves[std::min(i + 6, end - 1)];
      __builtin_prefetch(pair.from.row(far.from), 0, 2);
      const RowMove later = moves[std::min(i + 1, end - 1)];
      copier.copy(pair.to.row(moves[i].to), pair.from.row(moves[i].from), pair.to.row(later.to),
                  pair.from.row(later.from));
    }
    if (bytes >= kStreamingBytes) finish_streams();
  });
}

void move_rows(std::span<const RowTensor> pools, std::vector<RowMove> moves) {
  const RowSet written = keep_last_moves(moves);
  std::erase_if(moves, [](RowMove move) { return move.to == move.from; });
  // Only rows that are both read and written take the way through a copy.
  std::vector<RowMove> saves, restores;
  std::erase_if(moves, [&](RowMove move) {
    if (!written.contains(move.from)) return false;
    restores.push_back({move.to, std::ssize(saves)});
    saves.push_back({std::ssize(saves), move.from});
    return true;
  });

  std::vector<Tensor> copies;
  copies.reserve(saves.empty() ? 0 : pools.size());
  std::vector<RowPair> direct, saving, restoring;
  for (const RowTensor& pool : pools) {
    direct.push_back({pool, pool});
    if (saves.empty()) continue;
    Tensor like = *pool.tensor;
    like.shape[0] = std::ssize(saves);
    if (pool.row_axes == 2) like.shape[1] = 1;
    const RowTensor copy{&copies.emplace_back(allocate_host(like)), pool.row_axes};
    saving.push_back({copy, pool});
    restoring.push_back({pool, copy});
  }
  copy_rows(saving, saves);
  copy_rows(direct, moves);
  copy_rows(restoring, restores);
}

}  // namespace kvx::cpu
