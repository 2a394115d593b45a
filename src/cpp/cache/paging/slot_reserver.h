#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/paging/pager.h"

namespace kvx::core {

// A sequence, one of whose layers is about to hold `length` tokens.
struct Growth {
  PagedTokens* tokens;
  int64_t length;

  // Only the first layer of a step does: it gets the slots for all layers.
  bool needs_slots() const { return length > tokens->reserved_length(); }
  // Counts the blocks that a layer group's window will free in this step.
  int64_t blocks_to_drop(int layer_group) const {
    return tokens->gap_blocks_at(layer_group, length) - tokens->table(layer_group).gap();
  }
};

// Gets the slots for appended tokens, and frees the blocks that the windows have left behind.
class SlotReserver {
 public:
  explicit SlotReserver(Pager& pager);

  // Gets all the memory that `commit` will need.
  void prepare(const char* operation, std::span<const Growth> growths);
  void commit(std::span<const Growth> growths) noexcept;

 private:
  void count_demand(std::span<const Growth> growths);
  void list_dropped_blocks(std::span<const Growth> growths, int layer_group);
  int64_t count_tail_copies(std::span<const Growth> growths, int layer_group);
  void drop_blocks(const Growth& growth, int layer_group) noexcept;
  void extend_table(const Growth& growth, int layer_group) noexcept;

  // A shared block that a sequence is about to append into.
  struct Tail {
    int32_t block;
    bool is_at_fill_mark;

    auto operator<=>(const Tail&) const = default;
  };

  Pager& pager_;
  Storage& storage_;
  const Layout& layout_;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<int64_t> demand_;  // blocks, for each layer group
  std::vector<int64_t> dropped_;
  std::vector<Tail> tails_;
  std::vector<SlotMove> moves_;
};

}  // namespace kvx::core
