#include "cache/paging/reservation.h"

#include <algorithm>

#include "backend/limits.h"

namespace kvx::core {

int64_t SlotReservation::reach_from(const Contents& contents, int64_t length) const {
  return std::min(length - layout_.max_rollback, contents.checkpoint.value_or(INT64_MAX));
}

void SlotReservation::advance_reach(Contents& contents, int64_t length) const {
  const int64_t reach = reach_from(contents, length);
  if (layout_.least_window && reach - layout_.least_window > layout_.sink_tokens) {
    contents.reach = std::max(contents.reach, reach);
  }
}

int64_t SlotReservation::gap_after(size_t member, int group) const {
  const Contents& contents = members_[member]->contents;
  const int64_t window = layout_.groups[group].window, gap = contents.tables[group].gap();
  if (!window || !extends(member)) return gap;
  // Counted from the length before the step, so that a chunk longer than the window works.
  const int64_t first_needed = reach_from(contents, contents.length()) - window;
  return std::max(gap, first_needed / layout_.block_size - layout_.sink_blocks);
}

void SlotReservation::count_demand() {
  for (int group = 0; group < cache_.groups(); ++group) {
    int64_t& demand = cache_.scratch.demand[group];
    demand = count_tail_copies(group) - count_freed(group);
    for (size_t i = 0; i < members_.size(); ++i) {
      const BlockTable& table = members_[i]->contents.tables[group];
      if (extends(i)) demand += ceil_div(end(i), layout_.block_size) - table.gap() - table.size();
    }
  }
}

void SlotReservation::reserve(const char* operation) {
  bool any = false;
  for (size_t i = 0; i < members_.size(); ++i) any |= extends(i);
  if (!any) return;
  const auto table_size = [&](size_t member, int group) {
    return ceil_div(end(member), layout_.block_size) - gap_after(member, group);
  };
  count_demand();
  if (layout_.least_window && cache_.prefixes.held_blocks() > 0 &&
      !cache_.storage.evict_for(cache_.scratch.demand)) {
    // The blocks that the windows are about to drop are as good as unused.
    for (int group = 0; group < cache_.groups(); ++group) {
      count_freed(group);
      cache_.prefixes.evict_listed(group, cache_.scratch.tallied);
    }
    count_demand();
  }
  cache_.storage.make_room(operation, cache_.scratch.demand);
  cache_.scratch.moves.reserve(members_.size());
  for (int group = 0; group < cache_.groups(); ++group) {
    for (size_t i = 0; i < members_.size(); ++i) {
      members_[i]->contents.tables[group].reserve(table_size(i, group));
    }
  }
}

// The blocks that all their holders are about to drop. It leaves all dropped ones in `tallied`.
int64_t SlotReservation::count_freed(int group) {
  std::vector<int64_t>& dropped = cache_.scratch.tallied;
  dropped.clear();
  for (size_t i = 0; i < members_.size(); ++i) {
    const BlockTable& table = members_[i]->contents.tables[group];
    for (int64_t j = gap_after(i, group) - table.gap() - 1; j >= 0; --j) {
      dropped.push_back(table[layout_.sink_blocks + j]);
    }
  }
  return cache_.storage.blocks(group).count_wholly_listed(dropped);
}

// No more than `extend` will make, so that a cache can be filled to its limit.
int64_t SlotReservation::count_tail_copies(int group) {
  const BlockAllocator& blocks = cache_.storage.blocks(group);
  // Twice the block that a sequence will append into, plus 1 if it is at that block's fill mark.
  std::vector<int64_t>& tails = cache_.scratch.tallied;
  tails.clear();
  for (size_t i = 0; i < members_.size(); ++i) {
    const Contents& contents = members_[i]->contents;
    const int64_t offset = contents.claimed % layout_.block_size;
    const int32_t tail = contents.tables[group].last();
    if (extends(i) && offset > 0 && blocks.holders(tail) > 1) {
      tails.push_back(2 * int64_t{tail} + (blocks.filled(tail) == offset));
    }
  }
  std::ranges::sort(tails);
  int64_t copies = 0;
  for (auto run = tails.begin(); run != tails.end();) {
    const auto next = std::upper_bound(run, tails.end(), *run | 1);
    // One writer stays in the block if it is at the fill mark, or is left as the last holder.
    const bool one_stays =
        next[-1] % 2 || next - run == blocks.holders(static_cast<int32_t>(*run / 2));
    copies += next - run - one_stays;
    run = next;
  }
  return copies;
}

void SlotReservation::commit() noexcept {
  bool any = false;
  for (size_t i = 0; i < members_.size(); ++i) any |= extends(i);
  if (!any) return;
  for (int group = 0; group < cache_.groups(); ++group) {
    for (size_t i = 0; i < members_.size(); ++i) {
      BlockTable& table = members_[i]->contents.tables[group];
      const int64_t count = gap_after(i, group) - table.gap();
      if (count == 0) continue;
      for (int64_t j = 0; j < count; ++j) {
        cache_.storage.blocks(group).release(table[layout_.sink_blocks + j]);
      }
      table.drop(layout_.sink_blocks, count);
      cache_.note_table_change();
    }
    cache_.scratch.moves.clear();
    for (size_t i = 0; i < members_.size(); ++i) {
      if (extends(i)) extend(members_[i]->contents, group, end(i));
    }
    cache_.storage.move(group, cache_.scratch.moves);
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    if (!extends(i)) continue;
    Contents& contents = members_[i]->contents;
    contents.step_start = contents.length();
    // What the windows have just freed counts from the length before the step.
    advance_reach(contents, contents.step_start);
    contents.reach_at_step_start = contents.reach;
    contents.claimed = end(i);
    advance_reach(contents, contents.claimed);
  }
  cache_.storage.trim();
}

void SlotReservation::extend(Contents& contents, int group, int64_t end) noexcept {
  BlockAllocator& blocks = cache_.storage.blocks(group);
  BlockTable& table = contents.tables[group];
  const int64_t size = layout_.block_size, offset = contents.claimed % size;
  if (offset > 0 && blocks.holders(table.last()) > 1 && blocks.filled(table.last()) != offset) {
    const int32_t shared = table.pop();
    table.push(blocks.take(table.last()));
    cache_.scratch.moves.push_back({table.last() * size, shared * size, offset});
    blocks.release(shared);
    cache_.note_table_change();
  }
  cache_.fill_table(table, group, end - contents.gap(group), table.size() - (offset > 0));
}

}  // namespace kvx::core
