#include "cache/paging/block_allocator.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"

namespace kvx::core {
namespace {

bool has_bit(std::span<const uint64_t> bits, int64_t index) {
  return bits[index / 64] >> (index % 64) & 1;
}

void set_bit(std::span<uint64_t> bits, int64_t index) {
  bits[index / 64] |= uint64_t{1} << (index % 64);
}

// Returns the first index in [begin, end) whose bit has that value, or else `end`.
int64_t find_bit(std::span<const uint64_t> bits, bool value, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; index = index / 64 * 64 + 64) {
    const uint64_t word = value ? bits[index / 64] : ~bits[index / 64];
    const uint64_t rest = word >> (index % 64);
    if (rest) return std::min(index + std::countr_zero(rest), end);
  }
  return end;
}

// Calls body(first, end) for each run of zeros among the first `count` bits.
template <class Body>
void for_zero_runs(std::span<const uint64_t> bits, int64_t count, const Body& body) {
  for (int64_t first = find_bit(bits, false, 0, count); first < count;) {
    const int64_t end = find_bit(bits, true, first, count);
    body(first, end);
    first = find_bit(bits, false, end, count);
  }
}

}  // namespace

int64_t BlockAllocator::extent() const {
  for (int64_t word = std::ssize(used_bits_) - 1; word >= 0; --word) {
    if (used_bits_[word]) return word * 64 + 64 - std::countl_zero(used_bits_[word]);
  }
  return 0;
}

void BlockAllocator::reserve(int64_t blocks) {
  blocks_.reserve(blocks);
  used_bits_.reserve(ceil_div(blocks, 64));
  written_bits_.reserve(ceil_div(blocks, 64));
}

void BlockAllocator::grow(int64_t blocks) noexcept {
  used_bits_.resize(ceil_div(blocks, 64));
  written_bits_.resize(ceil_div(blocks, 64));
  capacity_ = blocks;
}

int32_t BlockAllocator::lowest_free() noexcept {
  while (used_bits_[first_open_word_] == UINT64_MAX) ++first_open_word_;
  return static_cast<int32_t>(first_open_word_ * 64 +
                              std::countr_one(used_bits_[first_open_word_]));
}

int32_t BlockAllocator::take(int32_t previous) noexcept {
  int32_t block = previous + 1;
  if (block >= capacity_ || has_bit(used_bits_, block)) block = lowest_free();
  // Entries appear on first use, so that reserved blocks cost no memory.
  if (block >= known()) blocks_.resize(block + 1);
  if (has_bit(written_bits_, block)) {
    --idle_;
  } else {
    ++clean_changes_;
  }
  blocks_[block] = {.holders = 1, .fill_mark = 1};
  set_bit(used_bits_, block);
  set_bit(written_bits_, block);
  ++used_;
  ++table_entries_;
  return block;
}

void BlockAllocator::release(int32_t block) noexcept {
  --table_entries_;
  if (--blocks_[block].holders > 0) {
    if (non_prefix_holders(block) == 0) ++evictable_;
    return;
  }
  used_bits_[block / 64] &= ~(uint64_t{1} << (block % 64));
  first_open_word_ = std::min<int64_t>(first_open_word_, block / 64);
  --used_;
  ++idle_;
}

void BlockAllocator::share_with_prefix(int32_t block) noexcept {
  ++blocks_[block].holders;
  ++blocks_[block].prefix_holders;
}

void BlockAllocator::release_from_prefix(int32_t block) noexcept {
  // The prefix first becomes a plain holder.
  if (non_prefix_holders(block) == 0) --evictable_;
  --blocks_[block].prefix_holders;
  ++table_entries_;
  release(block);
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

void BlockAllocator::drain_idle(const RunVisitor& discard) noexcept {
  if (idle_ == 0) return;
  for_zero_runs(used_bits_, capacity_, [&](int64_t first, int64_t end) {
    if (find_bit(written_bits_, true, first, end) < end) discard(first, end - first);
  });
  std::ranges::copy(used_bits_, written_bits_.begin());
  clean_changes_ += idle_;
  idle_ = 0;
}

void BlockAllocator::for_inner_clean_runs(const RunVisitor& visit) const {
  for_zero_runs(written_bits_, known(), [&](int64_t first, int64_t end) {
    if (end < known()) visit(first, end - first);
  });
}

BlockAllocator BlockAllocator::renumbered(std::span<const int32_t> targets,
                                          int64_t capacity) const {
  BlockAllocator result;
  result.reserve(capacity);
  result.grow(capacity);
  for (int32_t block = 0; block < std::ssize(targets); ++block) {
    if (holders(block) == 0) continue;
    result.blocks_.resize(targets[block]);
    result.blocks_.push_back(blocks_[block]);
    set_bit(result.used_bits_, targets[block]);
    set_bit(result.written_bits_, targets[block]);
  }
  result.used_ = used_;
  result.evictable_ = evictable_;
  result.table_entries_ = table_entries_;
  result.clean_changes_ = clean_changes_ + known();
  return result;
}

}  // namespace kvx::core
