#include "stored/chunks.h"

#include <algorithm>
#include <cstring>

#include "core/checksum.h"
#include "core/limits.h"
#include "core/message.h"
#include "core/prefixes.h"
#include "cpu/threads.h"
#include "stored/identity.h"

namespace kvx::stored {
namespace {

using core::Access;
using core::CacheState;
using core::PrefixIndex;

// A chunk is these bytes, its key, the checksum of its planes, and the planes.
constexpr std::string_view kMagic = "kvxchnk1";
constexpr size_t kChecksumAt = kMagic.size() + kKeyBytes, kPlanesAt = kChecksumAt + 8;

int64_t blocks_per_chunk(const Layout& layout) { return ceil_div(16, layout.block_size); }

int64_t bytes_of(const Layout& layout, int64_t group) {
  return kPlanesAt + blocks_per_chunk(layout) * layout.groups.at(group).block_bytes;
}

std::vector<PlaneSlots> group_planes(CacheState& cache, int64_t group) {
  std::vector<PlaneSlots> planes;
  for (const int layer : cache.layout.groups[group].layers) {
    const LayerPools pools = cache.storage.manager().pools(layer);
    for (PlaneSlots& plane : planes_of(cache.layout.layers[layer], pools)) {
      planes.push_back(std::move(plane));
    }
  }
  return planes;
}

// Calls copy(slots, offset in the chunk, bytes) for each plane and block, and sums those bytes.
template <class BlockAt, class Copy>
uint64_t copy_planes(const Layout& layout, std::span<const PlaneSlots> planes,
                     const BlockAt& block_at, const Copy& copy) {
  Checksum checksum;
  size_t offset = kPlanesAt;
  for (const PlaneSlots& plane : planes) {
    const int64_t bytes = plane.slot_bytes * layout.block_size;
    for (int64_t i = 0; i < blocks_per_chunk(layout); ++i, offset += bytes) {
      std::byte* const slots = plane.data + block_at(i) * bytes;
      copy(slots, offset, bytes);
      checksum.add(slots, bytes);
    }
  }
  return checksum.value();
}

bool in_memory(const PrefixIndex::Path& path, int64_t group, int64_t block) {
  return block + 1 < std::ssize(path) && path[block + 1]->blocks[group] != core::kNoBlock;
}

template <class Test>
std::vector<ChunkId> chunks_where(const Layout& layout, TokenIds tokens, const Test& test) {
  const int64_t blocks = blocks_per_chunk(layout);
  std::vector<ChunkId> ids;
  for (int64_t index = 0; (index + 1) * blocks * layout.block_size <= std::ssize(tokens); ++index) {
    for (int group = 0; group < std::ssize(layout.groups); ++group) {
      if (test(group, index * blocks, (index + 1) * blocks)) ids.push_back({index, group});
    }
  }
  return ids;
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
  for (const ChunkId id : ids) counts[id.group] += blocks_per_chunk(cache.layout);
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

}  // namespace

int64_t chunk_tokens(const Cache& cache) {
  const Layout& layout = Access::cache(cache)->layout;
  return blocks_per_chunk(layout) * layout.block_size;
}

int64_t chunk_bytes(const Cache& cache, int64_t group) {
  return bytes_of(Access::cache(cache)->layout, group);
}

bool is_required(const Cache& cache, ChunkId id) {
  const Layout& layout = Access::cache(cache)->layout;
  return !layout.groups.at(id.group).window || id.index * chunk_tokens(cache) < layout.sink_tokens;
}

std::vector<ChunkId> held_chunks(const Sequence& sequence, TokenIds tokens) {
  const core::SequenceState& state = Access::state(sequence);
  const auto lock = state.enter("publish");
  core::check_publishable(state, tokens);
  const Layout& layout = state.cache->layout;
  return chunks_where(layout, tokens, [&](int group, int64_t first, int64_t end) {
    return state.contents.holds(group, first * layout.block_size, end * layout.block_size);
  });
}

void export_chunk(const Sequence& sequence, ChunkId id, std::string_view key, std::byte* to) {
  const core::SequenceState& state = Access::state(sequence);
  const auto lock = state.enter("publish");
  CacheState& cache = *state.cache;
  const int64_t size = cache.layout.block_size, count = blocks_per_chunk(cache.layout) * size;
  const int64_t start = id.index * count;
  const int group = static_cast<int>(id.group);
  if (start + count > state.contents.length() ||
      !state.contents.holds(group, start, start + count)) {
    fail("publish: the cache was cleared meanwhile. Publish again.");
  }
  cache.storage.manager().synchronize();
  const uint64_t checksum = copy_planes(
      cache.layout, group_planes(cache, group),
      [&](int64_t i) { return state.contents.block_of(group, start + i * size); },
      [&](std::byte* slots, size_t at, size_t bytes) { std::memcpy(to + at, slots, bytes); });
  std::memcpy(to, kMagic.data(), kMagic.size());
  key.copy(reinterpret_cast<char*>(to) + kMagic.size(), kKeyBytes);
  std::memcpy(to + kChecksumAt, &checksum, sizeof checksum);
}

std::vector<ChunkId> lacking_chunks(const Cache& handle, TokenIds tokens, std::string_view salt) {
  CacheState& cache = *Access::cache(handle);
  const auto lock = cache.enter();
  const PrefixIndex::Path path = cache.prefixes.find(tokens, salt);
  return chunks_where(cache.layout, tokens, [&](int group, int64_t block, int64_t end) {
    while (block < end && in_memory(path, group, block)) ++block;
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
        return in_memory(path, group, block) ||
               std::ranges::binary_search(offered, order({block / blocks, group}), {}, order);
      });
  std::vector<ChunkId> wanted;
  for (const ChunkId id : offered) {
    const int64_t first = id.index * blocks;
    if (first >= prefix.blocks) break;
    if (first < layout.sink_blocks || first + blocks > prefix.firsts[id.group])
      wanted.push_back(id);
  }
  prepare_pages(cache, path, wanted);
  return wanted;
}

std::vector<ChunkId> import_chunks(const Cache& handle, TokenIds tokens, std::string_view salt,
                                   std::span<const Chunk> chunks) {
  CacheState& cache = *Access::cache(handle);
  const Layout& layout = cache.layout;
  const int64_t blocks = blocks_per_chunk(layout);
  std::vector<const Chunk*> whole;
  std::vector<ChunkId> damaged;
  damaged.reserve(chunks.size());
  std::vector<int64_t> counts(cache.groups());
  int64_t bytes = 0;
  for (const Chunk& chunk : chunks) {
    if (std::ssize(chunk.bytes) != bytes_of(layout, chunk.id.group) ||
        !chunk.bytes.starts_with(kMagic) ||
        chunk.bytes.substr(kMagic.size(), kKeyBytes) != chunk.key) {
      damaged.push_back(chunk.id);
      continue;
    }
    whole.push_back(&chunk);
    counts[chunk.id.group] += blocks;
    bytes += std::ssize(chunk.bytes);
  }
  if (whole.empty()) return damaged;
  std::vector<int32_t> taken(whole.size() * blocks);
  std::vector<char> is_sound(whole.size());
  std::vector<std::vector<PlaneSlots>> planes;

  const auto lock = cache.enter();
  const int64_t end = (whole.back()->id.index + 1) * blocks * layout.block_size;
  const PrefixIndex::Path path = cache.prefixes.insert(tokens.first(end), salt);
  try {
    make_room_beside(cache, path, counts);
    cache.storage.manager().synchronize();
    for (int group = 0; group < cache.groups(); ++group)
      planes.push_back(group_planes(cache, group));
  } catch (...) {
    cache.prefixes.touch(path);
    throw;
  }
  std::ranges::fill(counts, core::kNoBlock);  // now each group's latest block
  for (size_t i = 0; i < taken.size(); ++i) {
    const int64_t group = whole[i / blocks]->id.group;
    core::BlockAllocator& allocator = cache.storage.blocks(group);
    counts[group] = taken[i] = allocator.take(counts[group]);
    allocator.set_filled(taken[i], layout.block_size);
  }
  cpu::parallel_for(
      std::ssize(whole), cpu::threads_for(bytes / cpu::kBytesPerThread), [&](int64_t c, int) {
        const char* const from = whole[c]->bytes.data();
        const uint64_t checksum = copy_planes(
            layout, planes[whole[c]->id.group], [&](int64_t i) { return taken[c * blocks + i]; },
            [&](std::byte* slots, size_t at, size_t size) { std::memcpy(slots, from + at, size); });
        is_sound[c] = std::memcmp(from + kChecksumAt, &checksum, sizeof checksum) == 0;
      });
  for (size_t i = 0; i < taken.size(); ++i) {
    const ChunkId id = whole[i / blocks]->id;
    if (is_sound[i / blocks]) {
      cache.prefixes.attach(*path[id.index * blocks + i % blocks + 1], id.group, taken[i]);
    } else if (i % blocks == 0) {
      damaged.push_back(id);
    }
    cache.storage.blocks(id.group).release(taken[i]);
  }
  cache.prefixes.touch(path);
  return damaged;
}

}  // namespace kvx::stored
