#include "cache/paging/pager.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kvx::core {

Pager::Pager(Storage& storage)
    : layout_(storage.layout()), storage_(storage), demand_(layout_.layer_groups.size()) {}

void Pager::reserve(const char* operation, int64_t tokens) {
  // Unlike ceil_div, this cannot overflow.
  const int64_t blocks = tokens / layout_.block_size + (tokens % layout_.block_size != 0);
  std::ranges::fill(demand_, blocks);
  storage_.make_room(operation, demand_);
  storage_.promise(blocks);
}

void Pager::share(const PagedTokens& tokens) noexcept {
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockTable& table = tokens.table(layer_group);
    for (int64_t i = 0; i < table.size(); ++i) storage_.blocks(layer_group).share(table[i]);
  }
  note_table_change();
}

void Pager::take_blocks(const char* operation, PagedTokens& tokens, int64_t length, int64_t floor) {
  const int64_t block_size = layout_.block_size;
  const auto gap_of = [&](int layer_group) {
    const int64_t first_needed = unneeded_tokens(layout_, layer_group, floor).end;
    return std::max<int64_t>(first_needed / block_size - layout_.sink_blocks, 0);
  };
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    demand_[layer_group] = ceil_div(length, block_size) - gap_of(layer_group);
  }
  storage_.make_room(operation, demand_);
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    tokens.tables_[layer_group].reserve(demand_[layer_group] + 1);

  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    BlockTable& table = tokens.tables_[layer_group];
    table.set_gap(gap_of(layer_group));
    fill_table(table, layer_group, length - table.gap() * block_size, 0);
  }
  tokens.note_start(length, floor);
  tokens.loaded_floor_ = floor;
  storage_.trim();
}

void Pager::take_full_blocks(int layer_group, std::span<int32_t> blocks) noexcept {
  int32_t previous = kNoBlock;
  for (int32_t& block : blocks) {
    block = storage_.blocks(layer_group).take(previous);
    storage_.blocks(layer_group).set_fill_mark(block, layout_.block_size);
    previous = block;
  }
}

void Pager::release_blocks(int layer_group, std::span<const int32_t> blocks) noexcept {
  for (const int32_t block : blocks) storage_.blocks(layer_group).release(block);
}

void Pager::warm_free_blocks(std::span<const int64_t> counts) {
  BlockTable table;
  table.reserve(std::ranges::max(counts));
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    fill_table(table, layer_group, counts[layer_group] * layout_.block_size, 0);
    while (table.size() > 0) storage_.blocks(layer_group).release(table.pop());
  }
}

void Pager::fill_table(BlockTable& table, int layer_group, int64_t slots,
                       int64_t first_written) noexcept {
  BlockAllocator& blocks = storage_.blocks(layer_group);
  const int64_t block_size = layout_.block_size;
  const int64_t first_new = table.size();
  while (table.size() * block_size < slots) {
    table.push(blocks.take(table.last()));
    note_table_change();
  }
  for (int64_t entry = first_written; entry < table.size(); ++entry) {
    blocks.set_fill_mark(table[entry], std::min(block_size, slots - entry * block_size));
  }
  for (int64_t run = first_new; run < table.size();) {
    int64_t run_end = run + 1;
    while (run_end < table.size() && table[run_end] == table[run_end - 1] + 1) ++run_end;
    storage_.populate(layer_group, table[run], run_end - run);
    run = run_end;
  }
}

void Pager::truncate(PagedTokens& tokens, int64_t length) noexcept {
  std::ranges::fill(tokens.lengths_, length);
  tokens.note_rollback(length);
  release_tail(tokens);
}

bool Pager::release_unwritten(PagedTokens& tokens) noexcept {
  const int64_t written = std::ranges::max(tokens.lengths_);
  const bool has_unwritten = tokens.reserved_length() > written;
  if (has_unwritten) tokens.note_rollback(written);
  release_tail(tokens);
  return has_unwritten;
}

// Releases the blocks that no layer's length reaches.
void Pager::release_tail(PagedTokens& tokens) noexcept {
  const int64_t length = std::ranges::max(tokens.lengths_);
  tokens.reserved_length_ = length;
  if (length == 0) tokens.frames_.reset();
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    BlockTable& table = tokens.tables_[layer_group];
    if (length <= tokens.gap_begin()) table.set_gap(0);
    while (table.size() + table.gap() > ceil_div(length, layout_.block_size)) {
      storage_.blocks(layer_group).release(table.pop());
      note_table_change();
    }
    table.shrink_towards(0);
  }
  storage_.trim();
}

template <class Places>
void Pager::unshare_places(const char* operation, PagedTokens& tokens, const Places& places_in) {
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    demand_[layer_group] = 0;
    for_shared_entries(tokens.table(layer_group), layer_group, places_in(layer_group),
                       [&](int64_t) { ++demand_[layer_group]; });
  }
  storage_.make_room(operation, demand_);
  moves_.reserve(std::ranges::max(demand_));

  const int64_t block_size = layout_.block_size;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    BlockAllocator& blocks = storage_.blocks(layer_group);
    BlockTable& table = tokens.tables_[layer_group];
    const int64_t held = tokens.end_place(layer_group, tokens.reserved_length());
    moves_.clear();
    for_shared_entries(table, layer_group, places_in(layer_group), [&](int64_t entry) {
      const int32_t shared = table[entry];
      const int32_t copy = blocks.take(table.before(entry));
      const int64_t slots = std::min(block_size, held - entry * block_size);
      blocks.set_fill_mark(copy, slots);
      moves_.push_back({.to = copy * block_size, .from = shared * block_size, .count = slots});
      blocks.release(shared);
      table[entry] = copy;
      note_table_change();
    });
    storage_.move(layer_group, moves_);
  }
  storage_.heap().free_if_large(moves_);
  // The copies may have taken fresh pages, while another layer group has idle ones to give back.
  if (std::ranges::max(demand_) > 0) storage_.trim();
}

void Pager::unshare(const char* operation, PagedTokens& tokens, int layer_group,
                    TokenRange written) {
  const int64_t end = tokens.end_place(layer_group, written.end);
  const TokenRange places{end - written.size(), end};
  unshare_places(operation, tokens,
                 [&](int other) { return other == layer_group ? places : TokenRange{}; });
}

void Pager::unshare_open_step(const char* operation, PagedTokens& tokens) {
  unshare_places(operation, tokens, [&](int layer_group) {
    return TokenRange{tokens.end_place(layer_group, tokens.length()),
                      tokens.end_place(layer_group, tokens.reserved_length())};
  });
}

PinnedBlocks Pager::pin(const PagedTokens& tokens, int layer_group, int32_t count) noexcept {
  const int32_t first = count > 0 ? tokens.table(layer_group)[0] : 0;
  for (int32_t i = 0; i < count; ++i) storage_.blocks(layer_group).share(first + i);
  return {layer_group, first, count, clears_};
}

void Pager::unpin(const PinnedBlocks& pinned) noexcept {
  if (pinned.clears != clears_) return;
  for (int32_t i = 0; i < pinned.count; ++i)
    storage_.blocks(pinned.layer_group).release(pinned.first + i);
  storage_.trim();
}

void Pager::clear() noexcept {
  storage_.clear();
  ++clears_;
}

void Pager::forget_blocks(PagedTokens& tokens) noexcept {
  for (BlockTable& table : tokens.tables_) table = {};
  truncate(tokens, 0);
}

}  // namespace kvx::core
