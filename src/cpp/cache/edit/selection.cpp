#include "cache/edit/selection.h"

#include <algorithm>
#include <vector>

#include "base/message.h"
#include "cache/sparse/sparse_step.h"

namespace kvx::core {
namespace {

int64_t base_of(const Selection& selection) {
  return selection.drafted ? selection.sequence->contents.claimed - *selection.drafted : 0;
}

int64_t count_unmoved(const Selection& selection) {
  int64_t count = 0;
  while (count < std::ssize(selection.indices) && selection.indices[count] == count) ++count;
  return count;
}

// A selection as one group's table sees it. Tokens only ever move to lower places.
struct Packing {
  Packing(const Selection& selection, int group_)
      : contents(selection.sequence->contents),
        group(group_),
        indices(selection.indices),
        base(base_of(selection)),
        first(contents.place(group, base)),
        end(first + std::ssize(indices)),
        changed(first) {
    while (changed < end && source(changed) == changed) ++changed;
  }

  int64_t source(int64_t place) const {
    const int64_t index = base + indices[place - first];
    return index < contents.gap_begin() ? index : index - contents.gap(group);
  }

  Contents& contents;
  const int group;
  const std::span<const int64_t> indices;
  const int64_t base;        // the index that `indices` count from
  const int64_t first, end;  // the places of the chosen tokens afterwards
  int64_t changed;           // the first of those that gets another token
};

void check(const char* operation, const CacheState& cache, const Selection& selection) {
  selection.sequence->check_between_steps(operation);
  const Contents& contents = selection.sequence->contents;
  const int64_t among = selection.drafted.value_or(contents.claimed);
  if (among < 0 || among > contents.claimed) {
    fail(operation, ": drafted is ", among, " but must be from 0 to ", contents.claimed,
         ", the sequence's length.");
  }
  const int64_t base = base_of(selection);
  contents.check_reach(operation, base);
  int64_t previous = -1;
  for (const int64_t index : selection.indices) {
    if (index < 0 || index >= among) {
      fail<std::out_of_range>(operation, ": indices holds ", index, " but there are ", among,
                              selection.drafted ? " drafted" : "", " tokens, counted from 0.");
    }
    if (index <= previous) {
      fail(operation, ": indices has ", index, " after ", previous,
           ", but must increase. Sort them, and name each token once.");
    }
    for (int group = 0; group < cache.groups(); ++group) {
      contents.check_held(operation, group, base + index, base + index + 1);
    }
    previous = index;
  }
}

void add_move(std::vector<SlotMove>& moves, SlotMove move) {
  SlotMove* const last = moves.empty() ? nullptr : &moves.back();
  const bool continues =
      last && last->to + last->count == move.to && last->from + last->count == move.from;
  if (continues) {
    last->count += move.count;
  } else if (move.count > 0) {
    moves.push_back(move);
  }
}

// A shared block is never written: its tokens go straight to a fresh one.
void plan_moves(CacheState& cache, const Packing& packing) noexcept {
  BlockAllocator& blocks = cache.storage.blocks(packing.group);
  BlockTable& table = packing.contents.tables[packing.group];
  const int64_t size = cache.layout.block_size;
  for (int64_t place = packing.changed; place < packing.end;) {
    const int64_t entry = place / size, stop = std::min(packing.end, (entry + 1) * size);
    const int32_t old = table[entry];
    const int32_t own =
        blocks.holders(old) > 1 ? blocks.take(entry ? table[entry - 1] : kNoBlock) : old;
    if (own != old) add_move(cache.scratch.moves, {own * size, old * size, place % size});
    for (; place < stop; ++place) {
      const int64_t from = packing.source(place);
      add_move(cache.scratch.moves,
               {own * size + place % size, table[from / size] * size + from % size, 1});
    }
    if (own == old) continue;
    blocks.set_filled(own, stop - entry * size);
    blocks.release(old);
    table[entry] = own;
    cache.note_table_change();
  }
}

}  // namespace

void select_tokens(const char* operation, CacheState& cache,
                   std::span<const Selection> selections) {
  for (const Selection& selection : selections) check(operation, cache, selection);
  size_t most_moves = 0;
  for (int group = 0; group < cache.groups(); ++group) {
    size_t moves = 0;
    cache.scratch.tallied.clear();
    for (const Selection& selection : selections) {
      const Packing packing(selection, group);
      moves += packing.end - packing.changed + 1;
      cache.tally_shared(packing.contents, group, packing.changed, packing.end);
    }
    // The last of a block's holders to write needs no copy.
    cache.scratch.demand[group] =
        std::ssize(cache.scratch.tallied) -
        cache.storage.blocks(group).count_wholly_listed(cache.scratch.tallied);
    most_moves = std::max(most_moves, moves);
  }
  cache.storage.make_room(operation, cache.scratch.demand);
  cache.scratch.moves.reserve(most_moves);
  std::vector<PositionMap> kept_positions;
  for (const Selection& selection : selections) {
    const Contents& contents = selection.sequence->contents;
    if (selection.drafted) continue;
    kept_positions.push_back(contents.positions.keeping(selection.indices, contents.claimed));
  }

  for (int group = 0; group < cache.groups(); ++group) {
    cache.scratch.moves.clear();
    for (const Selection& selection : selections) plan_moves(cache, Packing(selection, group));
    cache.storage.move(group, cache.scratch.moves);
  }
  auto positions = kept_positions.begin();
  for (const Selection& selection : selections) {
    Contents& contents = selection.sequence->contents;
    const int64_t base = base_of(selection);
    if (base <= cache.layout.sink_tokens) {
      // What is left starts at the first token again, and all of it is held.
      for (BlockTable& table : contents.tables) table.close_gap();
      cache.note_table_change();
    }
    const int64_t unmoved = count_unmoved(selection);
    for (int layer = 0; layer < std::ssize(contents.exact); ++layer) {
      cache.exact.select(layer, contents.exact[layer], base, selection.indices);
    }
    contents.go_back(base);
    contents.positions.truncate(base + unmoved);
    cache.truncate(contents, base + std::ssize(selection.indices));
    if (contents.edited_from > base) contents.note_edit(base + unmoved);
    if (selection.drafted) continue;
    contents.positions = std::move(*positions++);
    contents.note_edit(unmoved);
  }
  for (const Selection& selection : selections) {
    const Contents& contents = selection.sequence->contents;
    const int64_t length = contents.claimed;
    const int64_t changed = length - std::ssize(selection.indices) + count_unmoved(selection);
    for (int layer = 0; layer < std::ssize(contents.choices); ++layer) {
      refresh_anchors(cache, contents, layer, changed, length, length);
    }
  }
}

}  // namespace kvx::core
