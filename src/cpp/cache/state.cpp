#include "cache/state.h"

#include <algorithm>

#include "backend/limits.h"
#include "base/message.h"
#include "cache/self_check.h"

namespace kvx::core {

SequenceState::SequenceState(std::shared_ptr<CacheState> owner)
    : cache(std::move(owner)), contents(cache->layout) {
  const std::lock_guard lock(cache->mutex);
  entry = cache->sequences.insert(cache->sequences.end(), this);
}

SequenceState::~SequenceState() {
  const std::lock_guard lock(cache->mutex);
  if (freed) return;
  cache->truncate(contents, 0);
  cache->sequences.erase(entry);
}

std::unique_lock<std::mutex> SequenceState::enter(const char* operation) const {
  std::unique_lock<std::mutex> lock = cache->enter();
  check_live(operation);
  return lock;
}

void SequenceState::check_live(const char* operation) const {
  if (freed) fail(operation, ": the sequence was freed. Start a new one with cache.sequence().");
}

void SequenceState::check_between_steps(const char* operation) const {
  check_live(operation);
  const std::vector<int64_t>& lengths = contents.lengths;
  const auto [least, most] = std::minmax_element(lengths.begin(), lengths.end());
  if (*least != *most) {
    fail(operation, ": the sequence is in mid-step: layer ", most - lengths.begin(), " holds ",
         *most, " tokens and layer ", least - lengths.begin(), " holds ", *least,
         ". Append to every layer, or call truncate(", *least, ").");
  }
}

CacheState::CacheState(const CacheOptions& options)
    : layout(options),
      storage(layout, options, [this] { return prefixes.evict(); }),
      exact(layout, options),
      prefixes(layout, storage, exact) {
  check_once_against_host(storage.device().id());
  scratch.demand.resize(groups());
}

std::unique_lock<std::mutex> CacheState::enter() {
  std::unique_lock<std::mutex> lock = enter_to_release();
  storage.check_process();
  exact.check_process();
  return lock;
}

std::unique_lock<std::mutex> CacheState::enter_to_release() {
  turns.await_queued();
  return std::unique_lock<std::mutex>(mutex);
}

int CacheState::checked_layer(const char* operation, int64_t layer) const {
  if (layer < 0 || layer >= std::ssize(layout.layers)) {
    fail<std::out_of_range>(operation, ": layer is ", layer, " but the cache has layers 0 to ",
                            layout.layers.size() - 1, ".");
  }
  return static_cast<int>(layer);
}

void CacheState::hold(const Contents& contents) noexcept {
  for (int group = 0; group < groups(); ++group) {
    const BlockTable& table = contents.tables[group];
    for (int64_t i = 0; i < table.size(); ++i) storage.blocks(group).share(table[i]);
  }
  for (int layer = 0; layer < std::ssize(contents.exact); ++layer) {
    exact.share(layer, contents.exact[layer].slots);
  }
  note_table_change();
}

void CacheState::fill_table(BlockTable& table, int group, int64_t slots,
                            int64_t first_written) noexcept {
  BlockAllocator& blocks = storage.blocks(group);
  const int64_t size = layout.block_size, first_new = table.size();
  while (table.size() * size < slots) {
    table.push(blocks.take(table.last()));
    note_table_change();
  }
  for (int64_t i = first_written; i < table.size(); ++i) {
    blocks.set_filled(table[i], std::min(size, slots - i * size));
  }
  for (int64_t run = first_new, i = run + 1; i <= table.size(); ++i) {
    if (i < table.size() && table[i] == table[i - 1] + 1) continue;
    storage.populate(group, table[run], i - run);
    run = i;
  }
}

void CacheState::release_tail(Contents& contents) noexcept {
  contents.claimed = std::ranges::max(contents.lengths);
  contents.has_written_anchors &= contents.claimed > 0;
  for (int group = 0; group < groups(); ++group) {
    BlockTable& table = contents.tables[group];
    if (contents.claimed <= contents.gap_begin()) table.close_gap();
    while (table.size() + table.gap() > ceil_div(contents.claimed, layout.block_size)) {
      storage.blocks(group).release(table.pop());
      note_table_change();
    }
  }
  for (int layer = 0; layer < std::ssize(contents.exact); ++layer) {
    exact.truncate(layer, contents.exact[layer], contents.lengths[layer]);
  }
  storage.trim();
  exact.trim();
}

void CacheState::truncate(Contents& contents, int64_t length) noexcept {
  std::ranges::fill(contents.lengths, length);
  contents.go_back(length);
  contents.positions.truncate(length);
  release_tail(contents);
}

void CacheState::clear() noexcept {
  storage.clear();
  exact.clear();
  prefixes.clear();
  ++epoch_;
  for (SequenceState* sequence : sequences) {
    for (BlockTable& table : sequence->contents.tables) table = {};
    for (ExactCopy& copy : sequence->contents.exact) copy = {};
    truncate(sequence->contents, 0);
    sequence->contents.positions = {};
    sequence->contents.edited_from = {};
  }
}

int64_t CacheState::tally_shared(const Contents& contents, int group, int64_t begin, int64_t end) {
  int64_t count = 0;
  for (int64_t i = begin / layout.block_size; begin < end && i * layout.block_size < end; ++i) {
    const int32_t block = contents.tables[group][i];
    if (storage.blocks(group).holders(block) == 1) continue;
    scratch.tallied.push_back(block);
    ++count;
  }
  return count;
}

void CacheState::unshare(Contents& contents, int group, int64_t begin, int64_t end) noexcept {
  BlockAllocator& blocks = storage.blocks(group);
  BlockTable& table = contents.tables[group];
  const int64_t size = layout.block_size, held = contents.place(group, contents.claimed);
  scratch.moves.clear();
  for (int64_t i = begin / size; begin < end && i * size < end; ++i) {
    const int32_t shared = table[i];
    if (blocks.holders(shared) == 1) continue;
    table[i] = blocks.take(i ? table[i - 1] : kNoBlock);
    blocks.set_filled(table[i], std::min(size, held - i * size));
    scratch.moves.push_back({table[i] * size, shared * size, blocks.filled(table[i])});
    blocks.release(shared);
    note_table_change();
  }
  storage.move(group, scratch.moves);
}

void CacheState::own_blocks(const char* operation, Contents& contents, int group, int64_t begin,
                            int64_t end) {
  std::ranges::fill(scratch.demand, 0);
  scratch.tallied.clear();
  scratch.demand[group] = tally_shared(contents, group, begin, end);
  storage.make_room(operation, scratch.demand);
  scratch.moves.reserve(scratch.demand[group]);
  unshare(contents, group, begin, end);
}

}  // namespace kvx::core
