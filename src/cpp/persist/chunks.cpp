#include "persist/chunks.h"

#include <algorithm>

#include "base/message.h"
#include "base/scope_exit.h"
#include "base/threads.h"
#include "cache/handles.h"
#include "cache/sparse/summaries.h"
#include "persist/chunk_bytes.h"

namespace kvx::persist {
namespace {

using core::CacheState;
using Path = core::PrefixIndex::Path;

// Lists the whole chunks of these tokens for which is_wanted(id) holds.
template <class Test>
std::vector<ChunkId> chunks_where(const Layout& layout, TokenIds tokens, const Test& is_wanted) {
  const int64_t chunks = std::ssize(tokens) / (blocks_per_chunk(layout) * layout.block_size);
  std::vector<ChunkId> ids;
  for (int64_t index = 0; index < chunks; ++index) {
    for (int part = 0; part <= core::exact_part(layout); ++part) {
      const ChunkId id{index, part};
      if (!tokens_in(layout, id).empty() && is_wanted(id)) ids.push_back(id);
    }
  }
  return ids;
}

// Lists a chunk's blocks as ChunkCopier takes them. The list is empty if the sequence lacks any.
std::vector<int32_t> blocks_of(const core::SequenceState& sequence, ChunkId id) {
  const Layout& layout = sequence.cache().layout();
  const core::Contents& contents = sequence.contents();
  const core::TokenRange tokens = tokens_in(layout, id);
  if (is_exact(layout, id)) return sequence.cache().exact().list_first(contents.exact, tokens);
  const int layer_group = static_cast<int>(id.part);
  if (tokens.end > contents.tokens.length() || !contents.tokens.holds(layer_group, tokens))
    return {};
  std::vector<int32_t> blocks;
  for (int64_t token = tokens.begin; token < tokens.end; token += layout.block_size) {
    blocks.push_back(contents.tokens.block_of(layer_group, token));
  }
  return blocks;
}

// Faulting pages in chunk by chunk would take longer than the copies, so this maps them at once.
void prepare_pages(CacheState& cache, const Path& path, std::span<const ChunkId> ids) {
  const Layout& layout = cache.layout();
  std::vector<int64_t> counts(layout.layer_groups.size());
  for (const ChunkId id : ids) {
    if (!is_exact(layout, id)) counts[id.part] += blocks_per_chunk(layout);
  }
  try {
    cache.prefixes().make_room_beside("match", path, counts);
  } catch (const CacheFullError&) {
    return;  // some of the chunks may still fit
  }
  cache.pager().warm_free_blocks(counts);
}

// Returns whether the chunk was undamaged.
bool import_exact_copies(CacheState& cache, const Path& path, const Chunk& chunk) {
  const Layout& layout = cache.layout();
  core::ExactStore& exact = cache.exact();
  const int64_t tokens = tokens_in(layout, chunk.id).size();
  const core::ExactSlots slots = exact.take_list("match", tokens);
  const ScopeExit release([&] { exact.release_list(slots); });
  if (!ChunkCopier(cache, chunk.id.part).read_chunk(slots, chunk.bytes)) return false;
  int64_t block = chunk.id.index * blocks_per_chunk(layout);
  for (int64_t begin = 0; begin < tokens; begin += layout.block_size, ++block) {
    const core::TokenRange in_block{begin, std::min(begin + layout.block_size, tokens)};
    cache.prefixes().attach_exact(path, block, exact.part_of_list(slots, in_block));
  }
  return true;
}

// Imports one layer group's chunks, and adds the damaged ones to a list that has room for all.
void import_blocks(CacheState& cache, const Path& path, const core::Frames& frames, int layer_group,
                   std::span<const Chunk* const> chunks, std::vector<ChunkId>& damaged) {
  const Layout& layout = cache.layout();
  const int64_t chunk_blocks = blocks_per_chunk(layout);
  const int64_t count = std::ssize(chunks);
  std::vector<char> is_intact(count);  // not bool, as several threads write it
  std::vector<int64_t> demand(layout.layer_groups.size());
  demand[layer_group] = count * chunk_blocks;
  std::vector<int32_t> blocks(demand[layer_group]);
  cache.prefixes().make_room_beside("match", path, demand);
  cache.pager().take_full_blocks(layer_group, blocks);
  const ScopeExit release([&] { cache.pager().release_blocks(layer_group, blocks); });

  const auto blocks_of_chunk = [&](int64_t i) {
    return std::span(blocks).subspan(i * chunk_blocks, chunk_blocks);
  };
  const ChunkCopier copier(cache, layer_group);
  const int threads = threads_for(count * std::ssize(chunks[0]->bytes) / kBytesPerThread);
  fallible_for(count, threads, [&](int64_t i) {
    is_intact[i] = copier.read_chunk(blocks_of_chunk(i), chunks[i]->bytes);
  });
  for (const int layer : layout.layer_groups[layer_group].layers)
    core::summarize_blocks(cache.storage(), layer, blocks, frames);

  for (int64_t i = 0; i < count; ++i) {
    if (!is_intact[i]) {
      damaged.push_back(chunks[i]->id);
      continue;
    }
    for (int64_t j = 0; j < chunk_blocks; ++j) {
      const int64_t block = chunks[i]->id.index * chunk_blocks + j;
      cache.prefixes().attach(path, block, layer_group, blocks_of_chunk(i)[j]);
    }
  }
}

core::Frames frames_in(CacheState& cache, const Prefix& prefix) {
  const int64_t size = core::Frames::size(cache.layout());
  if (std::ssize(prefix.frames) != size)
    fail("match: the frames have ", prefix.frames.size(), " bytes but must have ", size, ".");
  return {cache.layout(), prefix.frames, cache.storage().heap()};
}

Path find(CacheState& cache, const Prefix& prefix) {
  if (prefix.frames.empty()) return cache.prefixes().find(prefix.tokens, prefix.salt);
  const core::Frames frames = frames_in(cache, prefix);
  return cache.prefixes().find(prefix.tokens, prefix.salt, &frames);
}

}  // namespace

int64_t frames_size(const Cache& cache) {
  return core::Frames::size(core::cache_of(cache).layout());
}

std::vector<uint8_t> frames_of(const Sequence& handle) {
  const core::SequenceState& sequence = core::state_of(handle);
  const auto lock = sequence.enter("publish");
  return sequence.contents().tokens.frames().bytes();
}

int64_t chunk_tokens(const Cache& cache) {
  const Layout& layout = core::cache_of(cache).layout();
  return blocks_per_chunk(layout) * layout.block_size;
}

int64_t chunk_bytes(const Cache& cache, ChunkId id) {
  return bytes_of(core::cache_of(cache).layout(), id);
}

bool is_required(const Cache& cache, ChunkId id) {
  const Layout& layout = core::cache_of(cache).layout();
  return is_exact(layout, id) || !layout.layer_groups.at(id.part).window ||
         tokens_in(layout, id).begin < layout.sink_tokens;
}

std::vector<ChunkId> held_chunks(const Sequence& handle, TokenIds tokens) {
  const core::SequenceState& sequence = core::state_of(handle);
  const auto lock = sequence.enter("publish");
  core::check_publishable(sequence.contents(), tokens);
  return chunks_where(sequence.cache().layout(), tokens,
                      [&](ChunkId id) { return !blocks_of(sequence, id).empty(); });
}

void export_chunk(const Sequence& handle, ChunkId id, std::string_view key, std::byte* to) {
  const core::SequenceState& sequence = core::state_of(handle);
  const auto lock = sequence.enter("publish");
  const std::vector<int32_t> blocks = blocks_of(sequence, id);
  if (blocks.empty()) fail("publish: the cache was cleared meanwhile. Publish again.");
  ChunkCopier(sequence.cache(), id.part).write_chunk(blocks, key, to);
  // The caller frees its buffer once the store has the chunk.
  sequence.cache().storage().heap().note_freed(bytes_of(sequence.cache().layout(), id));
}

std::vector<ChunkId> lacking_chunks(const Cache& handle, const Prefix& prefix) {
  CacheState& cache = core::cache_of(handle);
  const auto lock = cache.enter();
  const Path path = find(cache, prefix);
  const int64_t chunk_blocks = blocks_per_chunk(cache.layout());
  return chunks_where(cache.layout(), prefix.tokens, [&](ChunkId id) {
    for (int64_t block = id.index * chunk_blocks; block < (id.index + 1) * chunk_blocks; ++block) {
      if (!cache.prefixes().has(path, static_cast<int>(id.part), block)) return true;
    }
    return false;
  });
}

std::vector<ChunkId> wanted_chunks(const Cache& handle, const Prefix& prefix,
                                   std::span<const ChunkId> offered) {
  CacheState& cache = core::cache_of(handle);
  const Layout& layout = cache.layout();
  const auto lock = cache.enter();
  const Path path = find(cache, prefix);
  const int64_t chunk_blocks = blocks_per_chunk(layout);
  const auto as_pair = [](ChunkId id) { return std::pair(id.index, id.part); };
  const auto is_at_hand = [&](int part, int64_t block) {
    return cache.prefixes().has(path, part, block) ||
           std::ranges::binary_search(offered, as_pair({block / chunk_blocks, part}), {}, as_pair);
  };
  const core::PrefixBlocks longest =
      core::longest_prefix(layout, std::ssize(prefix.tokens), INT64_MAX, is_at_hand);
  std::vector<ChunkId> wanted;
  for (const ChunkId id : offered) {
    const int64_t first_block = id.index * chunk_blocks;
    if (first_block >= longest.blocks) break;
    const bool is_needed = is_exact(layout, id) || first_block < layout.sink_blocks ||
                           first_block + chunk_blocks > longest.first_blocks[id.part];
    if (is_needed) wanted.push_back(id);
  }
  prepare_pages(cache, path, wanted);
  return wanted;
}

std::vector<ChunkId> import_chunks(const Cache& handle, const Prefix& prefix,
                                   std::span<const Chunk> chunks) {
  if (chunks.empty()) return {};
  CacheState& cache = core::cache_of(handle);
  const Layout& layout = cache.layout();
  const int exact_part = core::exact_part(layout);
  std::vector<ChunkId> damaged;
  damaged.reserve(chunks.size());
  std::vector<std::vector<const Chunk*>> by_part(exact_part + 1);
  for (const Chunk& chunk : chunks) {
    if (looks_whole(layout, chunk)) {
      by_part[chunk.id.part].push_back(&chunk);
    } else {
      damaged.push_back(chunk.id);
    }
  }

  const auto lock = cache.enter();
  // The caller is about to free the chunks' bytes.
  for (const Chunk& chunk : chunks) cache.storage().heap().note_freed(std::ssize(chunk.bytes));
  const int64_t covered_tokens = (chunks.back().id.index + 1) * chunk_tokens(handle);
  const core::Frames frames = frames_in(cache, prefix);
  const Path path =
      cache.prefixes().insert(prefix.tokens.first(covered_tokens), prefix.salt, frames);
  const ScopeExit touch([&] { cache.prefixes().touch(path); });
  for (int layer_group = 0; layer_group < exact_part; ++layer_group) {
    if (!by_part[layer_group].empty())
      import_blocks(cache, path, frames, layer_group, by_part[layer_group], damaged);
  }
  for (const Chunk* chunk : by_part[exact_part]) {
    if (!import_exact_copies(cache, path, *chunk)) damaged.push_back(chunk->id);
  }
  return damaged;
}

}  // namespace kvx::persist
