#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace kvx::core {

inline constexpr int32_t kNoBlock = -1;

// Knows which blocks are in use, and by how many holders. Only `reserve` allocates memory.
class BlockAllocator {
 public:
  int64_t capacity() const { return capacity_; }
  int64_t used() const { return used_; }
  // Counts the free blocks that were written once, and so still take memory.
  int64_t idle() const { return idle_; }
  // Returns one more than the highest block in use.
  int64_t extent() const;

  // Lets a later `grow(blocks)` succeed.
  void reserve(int64_t blocks);
  void grow(int64_t blocks) noexcept;

  // Takes a free block, which must exist: the one after `previous` if possible, else the lowest.
  int32_t take(int32_t previous) noexcept;
  void share(int32_t block) noexcept { ++blocks_[block].holders; }
  void release(int32_t block) noexcept;
  int64_t holders(int32_t block) const { return blocks_[block].holders; }
  // `released` names a block once for each holder that is about to release it. This sorts that
  // list, and counts the blocks that will then be free.
  int64_t count_freed_by(std::vector<int64_t>& released) const;

  // No holder of a block sees more of its slots than its fill mark. A holder that sees exactly that
  // many may append in place, even though the block is shared.
  int64_t fill_mark(int32_t block) const { return blocks_[block].fill_mark; }
  void set_fill_mark(int32_t block, int64_t slots) { blocks_[block].fill_mark = slots; }

  // Calls discard(first, count) for each run of free blocks that has idle ones. None is idle after.
  void drain_idle(const std::function<void(int64_t, int64_t)>& discard) noexcept;

 private:
  struct Block {
    uint32_t holders = 0;
    uint32_t fill_mark = 0;  // also non-zero for an idle block
  };

  bool is_used(int32_t block) const { return used_bits_[block / 64] >> (block % 64) & 1; }
  int32_t lowest_free() noexcept;

  std::vector<Block> blocks_;
  std::vector<uint64_t> used_bits_;
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  int64_t idle_ = 0;
  int64_t first_open_word_ = 0;  // all words of used_bits_ before it are full
};

}  // namespace kvx::core
