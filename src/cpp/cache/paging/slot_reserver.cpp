#include "cache/paging/slot_reserver.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kvx::core {

SlotReserver::SlotReserver(Pager& pager)
    : pager_(pager),
      storage_(pager.storage_),
      layout_(pager.layout_),
      demand_(layout_.layer_groups.size()) {}

void SlotReserver::prepare(const char* operation, std::span<const Growth> growths) {
  if (std::ranges::none_of(growths, &Growth::needs_slots)) return;
  count_demand(growths);
  Evictor* const evictor = storage_.evictor();
  if (layout_.least_window && evictor && evictor->held_blocks() > 0 &&
      !storage_.evict_for(demand_)) {
    // The blocks that the windows are about to drop are as good as unused.
    for (int layer_group = 0; layer_group < pager_.layer_groups(); ++layer_group) {
      list_dropped_blocks(growths, layer_group);
      std::ranges::sort(dropped_);
      evictor->evict_with_others(layer_group, dropped_);
    }
    count_demand(growths);
  }
  storage_.make_room(operation, demand_);
  moves_.reserve(growths.size());
  for (int layer_group = 0; layer_group < pager_.layer_groups(); ++layer_group) {
    for (const auto& [tokens, length] : growths) {
      const int64_t gap = tokens->gap_blocks_at(layer_group, length);
      const int64_t entries = ceil_div(length, layout_.block_size) - gap;
      tokens->tables_[layer_group].shrink_towards(entries);
      tokens->tables_[layer_group].reserve(entries);
    }
  }
}

void SlotReserver::count_demand(std::span<const Growth> growths) {
  for (int layer_group = 0; layer_group < pager_.layer_groups(); ++layer_group) {
    list_dropped_blocks(growths, layer_group);
    int64_t demand = count_tail_copies(growths, layer_group);
    demand -= storage_.blocks(layer_group).count_freed_by(dropped_);
    for (const Growth& growth : growths) {
      if (!growth.needs_slots()) continue;
      const BlockTable& table = growth.tokens->table(layer_group);
      demand += ceil_div(growth.length, layout_.block_size) - table.gap() - table.size();
    }
    demand_[layer_group] = demand;
  }
}

// Lists in `dropped_` each block that a window is about to drop, once for each sequence.
void SlotReserver::list_dropped_blocks(std::span<const Growth> growths, int layer_group) {
  dropped_.clear();
  for (const Growth& growth : growths) {
    const BlockTable& table = growth.tokens->table(layer_group);
    const int64_t count = growth.blocks_to_drop(layer_group);
    for (int64_t i = 0; i < count; ++i) dropped_.push_back(table[layout_.sink_blocks + i]);
  }
}

// Counts no more copies than `extend_table` will make, so that a cache can be filled to its limit.
int64_t SlotReserver::count_tail_copies(std::span<const Growth> growths, int layer_group) {
  const BlockAllocator& blocks = storage_.blocks(layer_group);
  tails_.clear();
  for (const Growth& growth : growths) {
    const int64_t used_slots = growth.tokens->reserved_length() % layout_.block_size;
    const int32_t block = growth.tokens->table(layer_group).last();
    if (growth.needs_slots() && used_slots > 0 && blocks.holders(block) > 1) {
      tails_.push_back({block, blocks.fill_mark(block) == used_slots});
    }
  }
  std::ranges::sort(tails_);
  int64_t copies = 0;
  for (auto run = tails_.begin(); run != tails_.end();) {
    const auto run_end = std::upper_bound(run, tails_.end(), Tail{run->block, true});
    const int64_t writers = run_end - run;
    // One writer stays in the block if it is at the fill mark, or is left as the last holder.
    const bool one_stays = run_end[-1].is_at_fill_mark || writers == blocks.holders(run->block);
    copies += one_stays ? writers - 1 : writers;
    run = run_end;
  }
  return copies;
}

void SlotReserver::commit(std::span<const Growth> growths) noexcept {
  if (std::ranges::none_of(growths, &Growth::needs_slots)) return;
  for (int layer_group = 0; layer_group < pager_.layer_groups(); ++layer_group) {
    for (const Growth& growth : growths) drop_blocks(growth, layer_group);
    moves_.clear();
    for (const Growth& growth : growths) {
      if (growth.needs_slots()) extend_table(growth, layer_group);
    }
    storage_.move(layer_group, moves_);
  }
  for (const Growth& growth : growths) {
    if (growth.needs_slots()) growth.tokens->note_step(growth.length);
  }
  storage_.heap().free_if_large(dropped_);
  storage_.trim();
}

void SlotReserver::drop_blocks(const Growth& growth, int layer_group) noexcept {
  BlockTable& table = growth.tokens->tables_[layer_group];
  const int64_t count = growth.blocks_to_drop(layer_group);
  if (count == 0) return;
  for (int64_t i = 0; i < count; ++i)
    storage_.blocks(layer_group).release(table[layout_.sink_blocks + i]);
  table.widen_gap(layout_.sink_blocks, count);
  pager_.note_table_change();
}

void SlotReserver::extend_table(const Growth& growth, int layer_group) noexcept {
  BlockAllocator& blocks = storage_.blocks(layer_group);
  BlockTable& table = growth.tokens->tables_[layer_group];
  const int64_t block_size = layout_.block_size;
  const int64_t used_slots = growth.tokens->reserved_length() % block_size;
  const bool has_open_tail = used_slots > 0;
  if (has_open_tail && blocks.holders(table.last()) > 1 &&
      blocks.fill_mark(table.last()) != used_slots) {
    const int32_t shared = table.pop();
    const int32_t copy = blocks.take(table.last());
    table.push(copy);
    moves_.push_back({.to = copy * block_size, .from = shared * block_size, .count = used_slots});
    blocks.release(shared);
    pager_.note_table_change();
  }
  const int64_t first_written = has_open_tail ? table.size() - 1 : table.size();
  pager_.fill_table(table, layer_group, growth.length - growth.tokens->gap(layer_group),
                    first_written);
}

}  // namespace kvx::core
