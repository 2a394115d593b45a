#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/paging/paged_tokens.h"
#include "cache/paging/storage.h"

namespace kvx::core {

// Consecutive blocks that an exported view holds.
struct PinnedBlocks {
  int layer_group = 0;
  int32_t first = 0;
  int32_t count = 0;
  uint64_t clears = 0;  // how often the cache had been cleared; a later clear takes the blocks
};

// Gives blocks to sequences and takes them back. It keeps each block's count of holders equal to
// the tables, views and prefixes that name it, and lets nobody overwrite what another one sees.
class Pager {
 public:
  explicit Pager(Storage& storage);

  // Changes whenever a table changes or a plane may have moved.
  uint64_t generation() const { return table_changes_ + storage_.generation(); }

  // Makes room for this many more tokens in every layer group.
  void reserve(const char* operation, int64_t tokens);
  // Makes a copy of a sequence's tables one more holder of their blocks.
  void share(const PagedTokens& tokens) noexcept;
  // Gives an empty sequence fresh blocks for `length` tokens, less those that its windows do not
  // need from `floor` on.
  void take_blocks(const char* operation, PagedTokens& tokens, int64_t length, int64_t floor);
  // Fills the list with fresh blocks, which must exist, for a caller that writes them whole.
  void take_full_blocks(int layer_group, std::span<int32_t> blocks) noexcept;
  void release_blocks(int layer_group, std::span<const int32_t> blocks) noexcept;
  // Has the system map the pages of so many free blocks of each layer group, which must exist.
  void warm_free_blocks(std::span<const int64_t> counts);

  void truncate(PagedTokens& tokens, int64_t length) noexcept;
  // Gives back the slots that a failed step reserved and no layer has written. Returns whether
  // there were any.
  bool release_unwritten(PagedTokens& tokens) noexcept;

  // Copies the shared blocks among those of some held tokens, so that those can be overwritten.
  void unshare(const char* operation, PagedTokens& tokens, int layer_group, TokenRange written);
  // Does so in every layer group, for the tokens that some layers have yet to write.
  void unshare_open_step(const char* operation, PagedTokens& tokens);

  // Holds the first blocks of a table, which must be consecutive.
  PinnedBlocks pin(const PagedTokens& tokens, int layer_group, int32_t count) noexcept;
  void unpin(const PinnedBlocks& pinned) noexcept;

  // Frees all blocks at once. Every sequence must then be passed to `forget_blocks`.
  void clear() noexcept;
  void forget_blocks(PagedTokens& tokens) noexcept;

 private:
  friend class SlotReserver;
  friend class TokenPacker;

  int layer_groups() const { return static_cast<int>(layout_.layer_groups.size()); }
  void note_table_change() { ++table_changes_; }
  // Adds free blocks to a table, which has room for them, until it has `slots` slots. It sets the
  // fill marks of the entries from `first_written` on.
  void fill_table(BlockTable& table, int layer_group, int64_t slots,
                  int64_t first_written) noexcept;
  void release_tail(PagedTokens& tokens) noexcept;

  // Calls body(entry) for the shared blocks that hold any of the places [begin, end) of a table.
  template <class Body>
  void for_shared_entries(const BlockTable& table, int layer_group, TokenRange places,
                          const Body& body) {
    if (places.empty()) return;
    const int64_t block_size = layout_.block_size;
    for (int64_t entry = places.begin / block_size; entry * block_size < places.end; ++entry) {
      if (storage_.blocks(layer_group).holders(table[entry]) > 1) body(entry);
    }
  }
  // Unshares the blocks of places_in(layer group), in all layer groups or in none.
  template <class Places>
  void unshare_places(const char* operation, PagedTokens& tokens, const Places& places_in);

  const Layout& layout_;
  Storage& storage_;
  uint64_t table_changes_ = 0;
  uint64_t clears_ = 0;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<int64_t> demand_;  // blocks, for each layer group
  std::vector<SlotMove> moves_;
};

}  // namespace kvx::core
