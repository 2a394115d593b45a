#include "ops/row_copy.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/host_tensor.h"
#include "cpu/threads.h"

namespace kvx::ops {
namespace {

// A set of row numbers. It takes time and memory by its size, not by the pool's.
class RowSet {
 public:
  explicit RowSet(size_t most) : slots_(std::bit_ceil(2 * most + 2), -1) {}

  bool contains(int64_t row) { return slot(row) == row; }
  bool insert(int64_t row) { return std::exchange(slot(row), row) != row; }

 private:
  int64_t& slot(int64_t row) {
    size_t at =
        static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15 >> (std::countl_zero(slots_.size()) + 1);
    while (slots_[at] != -1 && slots_[at] != row) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  std::vector<int64_t> slots_;
};

// Copies rows in the longest runs that are contiguous on both sides.
class RowCopier {
 public:
  explicit RowCopier(const RowPair& pair)
      : to_(*pair.to.tensor), from_(*pair.from.tensor), axes_(to_.ndim - pair.to.row_axes) {
    for (; run_axes_ < axes_; ++run_axes_) {
      const int64_t size = to_.shape[to_.ndim - 1 - run_axes_];
      if (size != 1 && (stride(to_, run_axes_) != run_ || stride(from_, run_axes_) != run_)) break;
      run_ *= size;
    }
  }

  void copy(std::byte* to, const std::byte* from) const { copy(to, from, axes_); }
  int64_t run() const { return run_; }

 private:
  static int64_t stride(const Tensor& tensor, int from_end) {
    return tensor.strides[tensor.ndim - 1 - from_end] * tensor.dtype.bytes();
  }

  void copy(std::byte* to, const std::byte* from, int axes) const {
    if (axes == run_axes_) return static_cast<void>(std::memcpy(to, from, run_));
    for (int64_t i = 0; i < to_.shape[to_.ndim - axes]; ++i) {
      copy(to + i * stride(to_, axes - 1), from + i * stride(from_, axes - 1), axes - 1);
    }
  }

  const Tensor &to_, &from_;
  const int axes_;
  int run_axes_ = 0;
  int64_t run_ = to_.dtype.bytes();
};

int64_t row_bytes(const RowTensor& rows) {
  return rows.rows() ? rows.tensor->size() / rows.rows() * rows.tensor->dtype.bytes() : 0;
}

}  // namespace

void copy_rows(std::span<const RowPair> pairs, std::span<const RowMove> moves) noexcept {
  const int64_t count = std::ssize(moves);
  int64_t bytes = 0;
  for (const RowPair& pair : pairs) bytes += row_bytes(pair.to) * count;
  if (bytes == 0) return;
  const int threads = cpu::threads_for(bytes / cpu::kBytesPerThread);
  const int64_t shares = threads > 1 ? std::min<int64_t>(count, 2 * threads) : 1;
  cpu::parallel_for(std::ssize(pairs) * shares, threads, [&](int64_t task, int) {
    const RowPair& pair = pairs[task / shares];
    if (row_bytes(pair.to) == 0) return;
    const RowCopier copier(pair);
    const int64_t share = task % shares, end = count * (share + 1) / shares;
    for (int64_t i = count * share / shares; i < end; ++i) {
      // Scattered rows give the CPU's own prefetcher nothing to follow.
      for (int64_t at = 0; i + 1 < end && at < std::min<int64_t>(copier.run(), 4096); at += 64) {
        __builtin_prefetch(pair.from.row(moves[i + 1].from) + at);
        __builtin_prefetch(pair.to.row(moves[i + 1].to) + at, 1);
      }
      copier.copy(pair.to.row(moves[i].to), pair.from.row(moves[i].from));
    }
  });
}

void keep_last_moves(std::vector<RowMove>& moves) {
  if (moves.size() < 2) return;
  RowSet written(moves.size());
  auto kept = moves.rbegin();
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
    if (written.insert(move->to)) *kept++ = *move;
  }
  moves.erase(moves.begin(), kept.base());
}

void move_rows(std::span<const RowTensor> pools, std::vector<RowMove> moves) {
  keep_last_moves(moves);
  std::erase_if(moves, [](RowMove move) { return move.to == move.from; });
  RowSet written(moves.size());
  for (const RowMove move : moves) written.insert(move.to);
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

}  // namespace kvx::ops
