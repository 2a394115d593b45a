#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/paging/pager.h"

namespace kvx::core {

// Of a sequence's tokens from `base` on, only those at base + indices[i] are to stay.
struct Packing {
  PagedTokens* tokens;
  int64_t base;
  std::span<const int64_t> indices;  // rising

  int64_t new_length() const { return base + std::ssize(indices); }
  // The first index that will hold another token than it does now, or else the new length.
  int64_t first_moved() const;
};

// Moves chosen tokens together in every layer. Tokens only ever move to lower places.
class TokenPacker {
 public:
  explicit TokenPacker(Pager& pager);

  // Returns an empty list to gather packings in, which keeps its memory from call to call.
  std::vector<Packing>& empty_list();
  // Gets all the memory that `commit` will need.
  void prepare(const char* operation, std::span<const Packing> packings);
  // Moves the tokens. The caller then truncates each sequence to its new length.
  void commit(std::span<const Packing> packings) noexcept;

 private:
  void add_moves(const Packing& packing, int layer_group) noexcept;
  void add_move(SlotMove move) noexcept;

  Pager& pager_;
  Storage& storage_;
  const Layout& layout_;
  // These are kept between calls, as a loop with drafts packs tokens in every step.
  std::vector<Packing> list_;
  std::vector<int64_t> demand_;  // blocks, for each layer group
  std::vector<int64_t> overwritten_;
  std::vector<SlotMove> moves_;
};

}  // namespace kvx::core
