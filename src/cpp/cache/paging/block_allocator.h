#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace kvx::core {

inline constexpr int32_t kNoBlock = -1;

// Knows which blocks are in use, and by how many holders. A free block is *idle* if it has been
// written and still takes memory, and else *clean*. Only `reserve` and `renumbered` allocate.
class BlockAllocator {
 public:
  using RunVisitor = std::function<void(int64_t first, int64_t count)>;
  // The heap memory that each known block takes here.
  static constexpr int64_t kEntryBytes = 13;

  int64_t capacity() const { return capacity_; }
  int64_t used() const { return used_; }
  int64_t idle() const { return idle_; }
  // Counts the used blocks that only prefixes hold.
  int64_t evictable() const { return evictable_; }
  // Returns one more than the highest block in use.
  int64_t extent() const;
  // Returns one more than the highest block that has ever been in use.
  int64_t known() const { return std::ssize(blocks_); }
  // Sums non_prefix_holders over all blocks. Nearly each of those is an entry in a sequence's
  // table.
  int64_t table_entries() const { return table_entries_; }
  // Counts how often a block has become clean, or has ceased to be.
  int64_t clean_changes() const { return clean_changes_; }

  // Lets a later `grow(blocks)` succeed.
  void reserve(int64_t blocks);
  void grow(int64_t blocks) noexcept;

  // Takes a free block, which must exist: the one after `previous` if possible, else the lowest.
  int32_t take(int32_t previous) noexcept;
  void share(int32_t block) noexcept {
    if (non_prefix_holders(block) == 0) --evictable_;
    ++blocks_[block].holders;
    ++table_entries_;
  }
  void release(int32_t block) noexcept;
  int64_t holders(int32_t block) const { return blocks_[block].holders; }
  // `released` names a block once for each holder that is about to release it. This sorts that
  // list, and counts the blocks that will then be free.
  int64_t count_freed_by(std::vector<int64_t>& released) const;

  // A published prefix is a holder too, but it is counted apart, as it can be evicted.
  void share_with_prefix(int32_t block) noexcept;
  void release_from_prefix(int32_t block) noexcept;
  int64_t non_prefix_holders(int32_t block) const {
    return blocks_[block].holders - blocks_[block].prefix_holders;
  }

  // No holder of a block sees more of its slots than its fill mark. A holder that sees exactly that
  // many may append in place, even though the block is shared.
  int64_t fill_mark(int32_t block) const { return blocks_[block].fill_mark; }
  void set_fill_mark(int32_t block, int64_t slots) { blocks_[block].fill_mark = slots; }

  // Calls `discard` for each run of free blocks that has idle ones. All are clean after.
  void drain_idle(const RunVisitor& discard) noexcept;
  // Visits each run of clean blocks that comes before a used or an idle block.
  void for_inner_clean_runs(const RunVisitor& visit) const;

  // Returns an allocator of that capacity in which each used block has the number targets[block],
  // and no block is idle. The targets must rise.
  BlockAllocator renumbered(std::span<const int32_t> targets, int64_t capacity) const;

 private:
  struct Block {
    uint32_t holders = 0;
    uint32_t prefix_holders = 0;
    uint32_t fill_mark = 0;
  };
  using Bits = std::vector<uint64_t>;  // one for each block

  int32_t lowest_free() noexcept;

  std::vector<Block> blocks_;
  Bits used_bits_;
  Bits written_bits_;  // the used and the idle blocks
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  int64_t idle_ = 0;
  int64_t evictable_ = 0;
  int64_t table_entries_ = 0;
  int64_t clean_changes_ = 0;
  int64_t first_open_word_ = 0;  // all words of used_bits_ before it are full
};

}  // namespace kvx::core
