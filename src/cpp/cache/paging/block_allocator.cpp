#include "cache/paging/block_allocator.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"

namespace kvx::core {

int64_t BlockAllocator::extent() const {
  for (int64_t word = std::ssize(used_bits_) - 1; word >= 0; --word) {
    if (used_bits_[word]) return word * 64 + 64 - std::countl_zero(used_bits_[word]);
  }
  return 0;
}

void BlockAllocator::reserve(int64_t blocks) {
  blocks_.reserve(blocks);
  used_bits_.reserve(ceil_div(blocks, 64));
}

void BlockAllocator::grow(int64_t blocks) noexcept {
  used_bits_.resize(ceil_div(blocks, 64));
  capacity_ = blocks;
}

int32_t BlockAllocator::lowest_free() noexcept {
  while (used_bits_[first_open_word_] == UINT64_MAX) ++first_open_word_;
  return static_cast<int32_t>(first_open_word_ * 64 +
                              std::countr_one(used_bits_[first_open_word_]));
}

int32_t BlockAllocator::take(int32_t previous) noexcept {
  int32_t block = previous + 1;
  if (block >= capacity_ || is_used(block)) block = lowest_free();
  // Entries appear on first use, so that reserved blocks cost no memory.
  if (block >= std::ssize(blocks_)) blocks_.resize(block + 1);
  if (blocks_[block].fill_mark) --idle_;
  blocks_[block] = {.holders = 1, .fill_mark = 1};
  used_bits_[block / 64] |= uint64_t{1} << (block % 64);
  ++used_;
  return block;
}

void BlockAllocator::release(int32_t block) noexcept {
  if (--blocks_[block].holders > 0) return;
  used_bits_[block / 64] &= ~(uint64_t{1} << (block % 64));
  first_open_word_ = std::min<int64_t>(first_open_word_, block / 64);
  --used_;
  ++idle_;
}

int64_t BlockAllocator::count_freed_by(std::vector<int64_t>& released) const {
  std::ranges::sort(released);
  int64_t count = 0;
  for (auto run = released.begin(); run != released.end();) {
    const auto next = std::upper_bound(run, released.end(), *run);
    if (next - run == blocks_[*run].holders) ++count;
    run = next;
  }
  return count;
}

void BlockAllocator::drain_idle(const std::function<void(int64_t, int64_t)>& discard) noexcept {
  const int64_t known = std::ssize(blocks_);
  for (int64_t block = 0; block < known; ++block) {
    const int64_t first = block;
    bool any_idle = false;
    for (; block < known && blocks_[block].holders == 0; ++block) {
      any_idle |= blocks_[block].fill_mark != 0;
      blocks_[block].fill_mark = 0;
    }
    if (any_idle) discard(first, (block == known ? capacity_ : block) - first);
  }
  idle_ = 0;
}

}  // namespace kvx::core
