#include "persist/chunks.h"

#include <algorithm>

#include "backend/limits.h"
#include "base/message.h"
#include "base/threads.h"
#include "cache/prefix/prefixes.h"
#include "persist/chunk_bytes.h"

namespace kvx::persist {
namespace {

using core::Access;
using core::CacheState;
using core::PrefixIndex;

template <class Test>
std::vector<ChunkId> chunks_where(const Layout& layout, TokenIds tokens, const Test& test) {
  const int64_t blocks = blocks_per_chunk(layout);
  std::vector<ChunkId> ids;
  for (int64_t index = 0; (index + 1) * blocks * layout.block_size <= std::ssize(tokens); ++index) {
    for (int group = 0; group < std::ssize(layout.groups) + (exact_tokens(layout, index) > 0);
         ++group) {
      if (test(group, index * blocks, (index + 1) * blocks)) ids.push_back({index, group});
    }
  }
  return ids;
}

// As ChunkPlanes takes them. None unless the sequence has the whole chunk.
std::vector<int32_t> blocks_of(const CacheState& cache, const core::Contents& contents,
                               ChunkId id) {
  const Layout& layout = cache.layout;
  const int64_t count = blocks_per_chunk(layout) * layout.block_size, start = id.index * count;
  if (is_exact(layout, id))
    return core::exact_slots(contents, start, exact_tokens(layout, id.index));
  const int group = static_cast<int>(id.group);
  std::vector<int32_t> blocks;
  if (start + count > contents.length() || !contents.holds(group, start, start + count)) return {};
  contents.for_slots(group, start, start + count, [&](int64_t slot, int64_t) {
    blocks.push_back(static_cast<int32_t>(slot / layout.block_size));
  });
  return blocks;
}

void make_room_beside(CacheState& cache, const PrefixIndex::Path& path,
                      std::span<const int64_t> counts) {
  const auto guard = [&](bool on) {
    for (PrefixIndex::Node* node : path) node->guarded = on;
  };
  guard(true);
  try {
    cache.storage.make_room("match", counts);
  } catch (...) {
    guard(false);
    throw;
  }
  guard(false);
}

// Faulting pages in chunk by chunk would take longer than the copies. This leaves them idle.
void prepare_pages(CacheState& cache, const PrefixIndex::Path& path, std::span<const ChunkId> ids) {
  std::vector<int64_t> counts(cache.groups());
  for (const ChunkId id : ids) {
    if (!is_exact(cache.layout, id)) counts[id.group] += blocks_per_chunk(cache.layout);
  }
  core::BlockTable table;
  table.reserve(std::ranges::max(counts));
  try {
    make_room_beside(cache, path, counts);
  } catch (const CacheFullError&) {
    return;  // a part may fit
  }
  for (int group = 0; group < cache.groups(); ++group) {
    cache.fill_table(table, group, counts[group] * cache.layout.block_size, 0);
    while (table.size() > 0) cache.storage.blocks(group).release(table.pop());
  }
}

// Returns whether it was sound.
bool import_exact(CacheState& cache, const PrefixIndex::Path& path, const Chunk& chunk) {
  const Layout& layout = cache.layout;
  const int64_t count = exact_tokens(layout, chunk.id.index);
  std::vector<int32_t> slots(layout.exact_layers * count);
  std::vector<std::vector<int32_t>> by_block(ceil_div(count, layout.block_size));
  for (std::vector<int32_t>& own : by_block) own.reserve(slots.size());
  cache.prefixes.for_exact(
      slots, [&](int layer, auto) { cache.exact.make_room("match", layer, std::ssize(slots)); });
  const ChunkPlanes planes(cache, chunk.id.group);
  size_t taken = 0;
  cache.prefixes.for_exact(slots, [&](int layer, auto) {
    for (int64_t token = 0; token < count; ++token, ++taken) {
      slots[taken] = cache.exact.storage(layer).blocks(0).take(core::kNoBlock);
      by_block[token / layout.block_size].push_back(slots[taken]);
    }
  });
  const bool is_sound = planes.read_chunk(slots, chunk.bytes);
  for (size_t i = 0; is_sound && i < by_block.size(); ++i) {
    cache.prefixes.attach_exact(*path[chunk.id.index * blocks_per_chunk(layout) + i + 1],
                                std::move(by_block[i]));
  }
  cache.prefixes.for_exact(slots, [&](int layer, auto own) { cache.exact.release(layer, own); });
  return is_sound;
}

// Adds the unsound ones to `damaged`, which has room for all.
void import_blocks(CacheState& cache, const PrefixIndex::Path& path, int group,
                   std::span<const Chunk* const> chunks, std::vector<ChunkId>& damaged) {
  const Layout& layout = cache.layout;
  const int64_t each = blocks_per_chunk(layout), count = std::ssize(chunks);
  std::vector<int32_t> taken(count * each);
  std::vector<char> is_sound(count);
  std::vector<int64_t> counts(cache.groups());
  counts[group] = count * each;
  make_room_beside(cache, path, counts);
  const ChunkPlanes planes(cache, group);
  core::BlockAllocator& blocks = cache.storage.blocks(group);
  for (size_t i = 0; i < taken.size(); ++i) {
    taken[i] = blocks.take(i ? taken[i - 1] : core::kNoBlock);
    blocks.set_filled(taken[i], layout.block_size);
  }
  const int threads = threads_for(count * std::ssize(chunks[0]->bytes) / kBytesPerThread);
  try {
    fallible_for(count, threads, [&](int64_t i) {
      is_sound[i] = planes.read_chunk(std::span(taken).subspan(i * each, each), chunks[i]->bytes);
    });
    for (const int layer : layout.groups[group].layers) {
      if (!layout.layers[layer].summaries.count) continue;
      const LayerPlanes planes = cache.storage.manager().planes(layer);
      cache.storage.manager().summarize({planes.keys, planes.summaries, taken});
    }
  } catch (...) {
    for (const int32_t block : taken) blocks.release(block);
    throw;
  }
  for (int64_t i = 0; i < count * each; ++i) {
    const ChunkId id = chunks[i / each]->id;
    if (is_sound[i / each]) {
      cache.prefixes.attach(*path[id.index * each + i % each + 1], group, taken[i]);
    } else if (i % each == 0) {
      damaged.push_back(id);
    }
    blocks.release(taken[i]);
  }
}

}  // namespace

int64_t chunk_tokens(const Cache& cache) {
  const Layout& layout = Access::cache(cache)->layout;
  return blocks_per_chunk(layout) * layout.block_size;
}

int64_t chunk_bytes(const Cache& cache, ChunkId id) {
  return bytes_of(Access::cache(cache)->layout, id);
}

bool is_required(const Cache& cache, ChunkId id) {
  const Layout& layout = Access::cache(cache)->layout;
  return is_exact(layout, id) || !layout.groups.at(id.group).window ||
         id.index * chunk_tokens(cache) < layout.sink_tokens;
}

std::vector<ChunkId> held_chunks(const Sequence& sequence, TokenIds tokens) {
  const core::SequenceState& state = Access::state(sequence);
  const auto lock = state.enter("publish");
  core::check_publishable(state, tokens);
  const Layout& layout = state.cache->layout;
  return chunks_where(layout, tokens, [&](int group, int64_t first, int64_t end) {
    return !blocks_of(*state.cache, state.contents, {first / (end - first), group}).empty();
  });
}

void export_chunk(const Sequence& sequence, ChunkId id, std::string_view key, std::byte* to) {
  const core::SequenceState& state = Access::state(sequence);
  const auto lock = state.enter("publish");
  const std::vector<int32_t> blocks = blocks_of(*state.cache, state.contents, id);
  if (blocks.empty()) fail("publish: the cache was cleared meanwhile. Publish again.");
  ChunkPlanes(*state.cache, id.group).write_chunk(blocks, key, to);
}

std::vector<ChunkId> lacking_chunks(const Cache& handle, TokenIds tokens, std::string_view salt) {
  CacheState& cache = *Access::cache(handle);
  const auto lock = cache.enter();
  const PrefixIndex::Path path = cache.prefixes.find(tokens, salt);
  return chunks_where(cache.layout, tokens, [&](int group, int64_t block, int64_t end) {
    while (block < end && cache.prefixes.has(path, group, block)) ++block;
    return block < end;
  });
}

std::vector<ChunkId> wanted_chunks(const Cache& handle, TokenIds tokens, std::string_view salt,
                                   std::span<const ChunkId> offered) {
  CacheState& cache = *Access::cache(handle);
  const Layout& layout = cache.layout;
  const auto lock = cache.enter();
  const PrefixIndex::Path path = cache.prefixes.find(tokens, salt);
  const int64_t blocks = blocks_per_chunk(layout);
  const auto order = [](ChunkId id) { return std::pair(id.index, id.group); };
  const core::Prefix prefix =
      core::longest_prefix(layout, std::ssize(tokens), INT64_MAX, [&](int group, int64_t block) {
        return cache.prefixes.has(path, group, block) ||
               std::ranges::binary_search(offered, order({block / blocks, group}), {}, order);
      });
  std::vector<ChunkId> wanted;
  for (const ChunkId id : offered) {
    const int64_t first = id.index * blocks;
    if (first >= prefix.blocks) break;
    if (is_exact(layout, id) || first < layout.sink_blocks ||
        first + blocks > prefix.firsts[id.group])
      wanted.push_back(id);
  }
  prepare_pages(cache, path, wanted);
  return wanted;
}

std::vector<ChunkId> import_chunks(const Cache& handle, TokenIds tokens, std::string_view salt,
                                   std::span<const Chunk> chunks) {
  CacheState& cache = *Access::cache(handle);
  const Layout& layout = cache.layout;
  std::vector<ChunkId> damaged;
  damaged.reserve(chunks.size());
  std::vector<std::vector<const Chunk*>> by_group(cache.groups() + 1);
  for (const Chunk& chunk : chunks) {
    looks_whole(layout, chunk) ? by_group[chunk.id.group].push_back(&chunk)
                               : damaged.push_back(chunk.id);
  }
  if (chunks.empty()) return damaged;
  const auto lock = cache.enter();
  const PrefixIndex::Path path = cache.prefixes.insert(
      tokens.first((chunks.back().id.index + 1) * chunk_tokens(handle)), salt);
  try {
    for (int group = 0; group < cache.groups(); ++group) {
      if (!by_group[group].empty()) import_blocks(cache, path, group, by_group[group], damaged);
    }
    for (const Chunk* chunk : by_group.back()) {
      if (!import_exact(cache, path, *chunk)) damaged.push_back(chunk->id);
    }
  } catch (...) {
    cache.prefixes.touch(path);
    throw;
  }
  cache.prefixes.touch(path);
  return damaged;
}

}  // namespace kvx::persist
