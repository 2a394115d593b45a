#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace kvx::core {

inline constexpr int32_t kNoBlock = -1;

// Which blocks are in use, and by how many holders. Only `reserve` allocates.
class BlockAllocator {
 public:
  int64_t capacity() const { return capacity_; }
  int64_t used() const { return used_; }
  // Free blocks that were written once, and so still take memory.
  int64_t idle() const { return idle_; }
  // One past the highest block in use.
  int64_t extent() const;

  // Lets a later `grow(blocks)` succeed.
  void reserve(int64_t blocks);
  void grow(int64_t blocks) noexcept;

  // A free block, which must exist: the one after `previous` if possible, else the lowest.
  int32_t take(int32_t previous) noexcept;
  void share(int32_t block) noexcept { ++blocks_[block].holders; }
  void release(int32_t block) noexcept;
  int64_t holders(int32_t block) const { return blocks_[block].holders; }
  // How many blocks the list, which this sorts, names once for each of their holders.
  int64_t count_wholly_listed(std::vector<int64_t>& listed) const;

  // No holder sees more than this many of the block's slots. So one that sees exactly this many
  // may append in place even though the block is shared.
  int64_t filled(int32_t block) const { return blocks_[block].filled; }
  void set_filled(int32_t block, int64_t slots) { blocks_[block].filled = slots; }

  // Calls discard(first, count) for each run of free blocks that has idle ones, and forgets those.
  void drain_idle(const std::function<void(int64_t, int64_t)>& discard) noexcept;

 private:
  struct Block {
    uint32_t holders = 0;
    uint32_t filled = 0;  // also non-zero for an idle block
  };

  int32_t lowest_free() noexcept;

  std::vector<Block> blocks_;
  std::vector<uint64_t> used_bits_;
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  int64_t idle_ = 0;
  int64_t first_open_word_ = 0;  // all words of used_bits_ before it are full
};

}  // namespace kvx::core
