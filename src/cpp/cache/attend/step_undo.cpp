#include "cache/attend/step_undo.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kvx::core {

bool StepUndo::has_room(CacheState& cache, std::span<const Growth> growths) {
  // The blocks that an undo holds must not make a layer spill. A cache that cannot spill needs no
  // check: a step that finds no room there runs again with no undo.
  const Storage& storage = cache.storage();
  if (!storage.can_spill() || storage.has_spilled() || !storage.memory_limit()) return true;
  const Layout& layout = cache.layout();
  int64_t dropped_blocks = 0;
  int64_t bytes = storage.memory_use().needed();
  for (int layer_group = 0; layer_group < std::ssize(layout.layer_groups); ++layer_group) {
    for (const Growth& growth : growths) {
      if (!growth.needs_slots()) continue;
      dropped_blocks += growth.blocks_to_drop(layer_group);
      const int64_t full_blocks = growth.tokens->reserved_length() / layout.block_size;
      const int64_t new_blocks = ceil_div(growth.length, layout.block_size) - full_blocks;
      bytes += new_blocks * layout.layer_groups[layer_group].block_bytes;
    }
  }
  return dropped_blocks == 0 || bytes <= *storage.memory_limit();
}

StepUndo::StepUndo(CacheState& cache, Sequences members, std::span<const Growth> growths)
    : cache_(cache) {
  const Layout& layout = cache.layout();
  members_.reserve(members.size());
  for (SequenceState* member : members) {
    Contents& live = member->contents();
    members_.push_back({.live = &live, .before = live, .exact_only = Contents(layout)});
    members_.back().exact_only.exact = live.exact;
  }
  for (int layer_group = 0; layer_group < std::ssize(layout.layer_groups); ++layer_group) {
    for (const Growth& growth : growths) list_blocks(growth, layer_group);
  }

  // Nothing is held until all that can fail has passed.
  for (const Member& member : members_) cache.exact().share(member.exact_only.exact);
  for (const Block& block : held_) cache.storage().blocks(block.layer_group).share(block.number);
}

// Lists the blocks that may leave the table in this step: dropped ones and shared ones. The undo
// must hold no other block, as the step would then have to copy it.
void StepUndo::list_blocks(const Growth& growth, int layer_group) {
  const BlockAllocator& blocks = cache_.storage().blocks(layer_group);
  const BlockTable& table = growth.tokens->table(layer_group);
  const int64_t first_dropped = cache_.layout().sink_blocks;
  const int64_t end_dropped = first_dropped + growth.blocks_to_drop(layer_group);
  for (int64_t entry = 0; entry < table.size(); ++entry) {
    const Block block{layer_group, table[entry], blocks.fill_mark(table[entry])};
    const bool is_dropped = entry >= first_dropped && entry < end_dropped;
    if (is_dropped || blocks.holders(block.number) > 1) held_.push_back(block);
    if (entry + 1 == table.size()) tails_.push_back(block);
  }
}

StepUndo::~StepUndo() {
  if (!is_dismissed_) restore();
  for (const Block& block : held_) cache_.storage().blocks(block.layer_group).release(block.number);
  for (Member& member : members_) cache_.truncate(member.exact_only, 0);
}

void StepUndo::restore() noexcept {
  // All are shared before any is released, so that no block is free in between.
  for (const Member& member : members_) cache_.share(member.before);
  for (Member& member : members_) {
    cache_.truncate(*member.live, 0);
    *member.live = std::move(member.before);
  }
  for (const Block& tail : tails_) {
    cache_.storage().blocks(tail.layer_group).set_fill_mark(tail.number, tail.fill_mark);
  }
}

ImportanceBackup::ImportanceBackup(const LayerPlanes& planes, std::span<const Segment> sequences)
    : block_floats_(planes.keys.block_size * planes.keys.heads) {
  for (const Segment& sequence : sequences) {
    const int64_t count = ceil_div(sequence.end, planes.keys.block_size);
    for (const int32_t block : std::span(sequence.blocks, count)) {
      blocks_.push_back(planes.summaries.importance + block * block_floats_);
    }
  }
  copies_.reserve(blocks_.size() * block_floats_);
  for (const float* block : blocks_) copies_.insert(copies_.end(), block, block + block_floats_);
}

ImportanceBackup::~ImportanceBackup() {
  for (size_t i = 0; i < blocks_.size(); ++i) {
    std::copy_n(copies_.data() + i * block_floats_, block_floats_, blocks_[i]);
  }
}

}  // namespace kvx::core
