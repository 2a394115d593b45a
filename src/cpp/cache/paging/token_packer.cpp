#include "cache/paging/token_packer.h"

#include <algorithm>

namespace kvx::core {
namespace {

// A packing as one layer group's table sees it.
class TablePacking {
 public:
  TablePacking(const Packing& packing, int layer_group)
      : packing_(packing),
        layer_group_(layer_group),
        first_(packing.tokens->end_place(layer_group, packing.base)) {}

  // The place whose token goes to `place`.
  int64_t source(int64_t place) const {
    return packing_.tokens->place_of(layer_group_,
                                     packing_.base + packing_.indices[place - first_]);
  }

  // The places that get another token.
  TokenRange overwritten() const {
    TokenRange places{first_, first_ + std::ssize(packing_.indices)};
    while (!places.empty() && source(places.begin) == places.begin) ++places.begin;
    return places;
  }

 private:
  const Packing& packing_;
  const int layer_group_;
  const int64_t first_;
};

}  // namespace

int64_t Packing::first_moved() const {
  int64_t unmoved = 0;
  while (unmoved < std::ssize(indices) && indices[unmoved] == unmoved) ++unmoved;
  return base + unmoved;
}

TokenPacker::TokenPacker(Pager& pager)
    : pager_(pager),
      storage_(pager.storage_),
      layout_(pager.layout_),
      demand_(layout_.layer_groups.size()) {}

std::vector<Packing>& TokenPacker::empty_list() {
  list_.clear();
  return list_;
}

void TokenPacker::prepare(const char* operation, std::span<const Packing> packings) {
  int64_t most_moves = 0;
  for (int layer_group = 0; layer_group < pager_.layer_groups(); ++layer_group) {
    int64_t moves = 0;
    overwritten_.clear();
    for (const Packing& packing : packings) {
      const BlockTable& table = packing.tokens->table(layer_group);
      const TokenRange places = TablePacking(packing, layer_group).overwritten();
      moves += places.size() + 1;  // one more copies the start of a shared block
      pager_.for_shared_entries(table, layer_group, places,
                                [&](int64_t entry) { overwritten_.push_back(table[entry]); });
    }
    // The last of a block's holders to write needs no copy.
    demand_[layer_group] =
        std::ssize(overwritten_) - storage_.blocks(layer_group).count_freed_by(overwritten_);
    most_moves = std::max(most_moves, moves);
  }
  storage_.make_room(operation, demand_);
  moves_.reserve(most_moves);
}

void TokenPacker::commit(std::span<const Packing> packings) noexcept {
  for (int layer_group = 0; layer_group < pager_.layer_groups(); ++layer_group) {
    moves_.clear();
    for (const Packing& packing : packings) {
      add_moves(packing, layer_group);
      if (layout_.cohort_tokens == 0) continue;
      storage_.move(layer_group, moves_, &packing.tokens->frames());
      moves_.clear();
    }
    storage_.move(layer_group, moves_);
  }
  for (const Packing& packing : packings) {
    if (packing.base <= layout_.sink_tokens) {
      // What is left starts at the first token again, and all of it is held.
      for (BlockTable& table : packing.tokens->tables_) table.set_gap(0);
      pager_.note_table_change();
    }
    packing.tokens->note_rollback(packing.base);
  }
  storage_.heap().free_if_large(moves_);
  storage_.heap().free_if_large(overwritten_);
}

// A shared block is never written: the tokens that would go there go straight to a fresh one.
void TokenPacker::add_moves(const Packing& packing, int layer_group) noexcept {
  BlockAllocator& blocks = storage_.blocks(layer_group);
  BlockTable& table = packing.tokens->tables_[layer_group];
  const int64_t block_size = layout_.block_size;
  const TablePacking in_table(packing, layer_group);
  const TokenRange places = in_table.overwritten();
  for (int64_t place = places.begin; place < places.end;) {
    const int64_t entry = place / block_size;
    const int64_t block_end = std::min(places.end, (entry + 1) * block_size);
    const int32_t old_block = table[entry];
    const bool is_shared = blocks.holders(old_block) > 1;
    const int32_t block = is_shared ? blocks.take(table.before(entry)) : old_block;
    if (is_shared) add_move({block * block_size, old_block * block_size, place % block_size});
    for (; place < block_end; ++place) {
      const int64_t source = in_table.source(place);
      add_move({.to = block * block_size + place % block_size,
                .from = table[source / block_size] * block_size + source % block_size,
                .count = 1});
    }
    if (!is_shared) continue;
    blocks.set_fill_mark(block, block_end - entry * block_size);
    blocks.release(old_block);
    table[entry] = block;
    pager_.note_table_change();
  }
}

void TokenPacker::add_move(SlotMove move) noexcept {
  if (move.count == 0) return;
  if (!moves_.empty()) {
    SlotMove& last = moves_.back();
    if (last.to + last.count == move.to && last.from + last.count == move.from) {
      last.count += move.count;
      return;
    }
  }
  moves_.push_back(move);
}

}  // namespace kvx::core
