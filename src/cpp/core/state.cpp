#include "core/state.h"

#include <algorithm>

#include "core/limits.h"
#include "core/message.h"

namespace kvx::core {

int64_t Contents::length() const { return *std::min_element(lengths.begin(), lengths.end()); }

SequenceState::SequenceState(std::shared_ptr<CacheState> owner) : cache(std::move(owner)) {
  contents.lengths.resize(cache->layout.layers.size());
  const std::lock_guard lock(cache->mutex);
  entry = cache->sequences.insert(cache->sequences.end(), this);
}

SequenceState::~SequenceState() {
  const std::lock_guard lock(cache->mutex);
  if (freed) return;
  cache->truncate(contents, 0);
  cache->sequences.erase(entry);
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

CacheState::CacheState(const CacheOptions& options) : layout(options), storage(layout, options) {}

int CacheState::checked_layer(const char* operation, int64_t layer) const {
  if (layer < 0 || layer >= std::ssize(layout.layers)) {
    fail<std::out_of_range>(operation, ": layer is ", layer, " but the cache has layers 0 to ",
                            layout.layers.size() - 1, ".");
  }
  return static_cast<int>(layer);
}

void CacheState::claim(const char* operation, Sequences members, std::span<Segment> parts) {
  BlockAllocator& blocks = storage.blocks();
  int64_t new_blocks = 0;
  shared_tails_.clear();
  for (size_t i = 0; i < members.size(); ++i) {
    const Contents& contents = members[i]->contents;
    if (parts[i].end <= contents.claimed) continue;
    new_blocks += ceil_div(parts[i].end, layout.block_size) - contents.table.size();
    const int64_t offset = contents.claimed % layout.block_size;
    const int32_t tail = contents.table.last();
    if (offset > 0 && blocks.holders(tail) > 1) {
      shared_tails_.push_back({tail, blocks.filled(tail) == offset});
    }
  }
  storage.make_room(operation, new_blocks + count_tail_copies());
  moves_.clear();
  moves_.reserve(shared_tails_.size());
  for (size_t i = 0; i < members.size(); ++i) {
    members[i]->contents.table.reserve(ceil_div(parts[i].end, layout.block_size));
  }

  for (size_t i = 0; i < members.size(); ++i) {
    Contents& contents = members[i]->contents;
    if (parts[i].end > contents.claimed) extend(contents, parts[i].end);
    parts[i].blocks = contents.table.data();
  }
  storage.move(moves_);
}

// Exactly as many as `extend` will make, so that a cache can be filled to its limit.
int64_t CacheState::count_tail_copies() {
  std::sort(shared_tails_.begin(), shared_tails_.end(),
            [](SharedTail a, SharedTail b) { return a.block < b.block; });
  int64_t copies = 0;
  for (auto tail = shared_tails_.begin(); tail != shared_tails_.end();) {
    const int32_t block = tail->block;
    int64_t writers = 0;
    bool at_fill_mark = false;
    for (; tail != shared_tails_.end() && tail->block == block; ++tail, ++writers) {
      at_fill_mark |= tail->at_fill_mark;
    }
    // One writer stays in the block if it is at the fill mark, or is left as the last holder.
    copies += writers - (at_fill_mark || writers == storage.blocks().holders(block));
  }
  return copies;
}

void CacheState::extend(Contents& contents, int64_t end) noexcept {
  BlockAllocator& blocks = storage.blocks();
  BlockTable& table = contents.table;
  const int64_t block_size = layout.block_size;
  const int64_t offset = contents.claimed % block_size;
  if (offset > 0 && blocks.holders(table.last()) > 1 && blocks.filled(table.last()) != offset) {
    const int32_t shared = table.pop();
    table.push(blocks.take(table.last()));
    moves_.push_back({table.last() * block_size, shared * block_size, offset});
    blocks.release(shared);
    ++table_changes_;
  }
  for (int64_t missing = ceil_div(end, block_size) - table.size(), run = 0; missing > 0;) {
    const int32_t previous = table.last();
    table.push(blocks.take(previous));
    if (run > 0 && table.last() != previous + 1) {
      storage.populate(previous + 1 - run, run);
      run = 0;
    }
    ++run;
    if (--missing == 0) storage.populate(table.last() + 1 - run, run);
    ++table_changes_;
  }
  for (int64_t index = contents.claimed / block_size; index < table.size(); ++index) {
    blocks.set_filled(table[index], std::min(block_size, end - index * block_size));
  }
  contents.claimed = end;
}

void CacheState::release_tail(Contents& contents) noexcept {
  contents.claimed = *std::max_element(contents.lengths.begin(), contents.lengths.end());
  while (contents.table.size() > ceil_div(contents.claimed, layout.block_size)) {
    storage.blocks().release(contents.table.pop());
    ++table_changes_;
  }
  storage.trim();
}

void CacheState::truncate(Contents& contents, int64_t length) noexcept {
  std::fill(contents.lengths.begin(), contents.lengths.end(), length);
  release_tail(contents);
}

Contents CacheState::copy_of(const Contents& contents) {
  Contents copy{{}, contents.lengths, contents.claimed};
  copy.table.reserve(contents.table.size() + 1);
  for (int64_t i = 0; i < contents.table.size(); ++i) copy.table.push(contents.table[i]);
  return copy;
}

void CacheState::hold(const Contents& contents) noexcept {
  for (int64_t i = 0; i < contents.table.size(); ++i) storage.blocks().share(contents.table[i]);
  ++table_changes_;
}

void CacheState::clear() noexcept {
  for (SequenceState* sequence : sequences) {
    Contents& contents = sequence->contents;
    contents.table = {};
    std::fill(contents.lengths.begin(), contents.lengths.end(), 0);
    contents.claimed = 0;
  }
  storage.clear();
  ++epoch_;
}

}  // namespace kvx::core
