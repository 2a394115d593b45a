// Published prefixes as the chunks of a prefix store. The keys and the stores are Python's.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kvx/cache.h"

namespace kvx::persist {

inline constexpr size_t kKeyBytes = 32;

// A chunk holds `chunk_tokens` tokens, the index-th such, of the layers with one window. The group
// after the last holds the exact copies of the first tokens.
struct ChunkId {
  int64_t index;
  int64_t group;
};

struct Chunk {
  ChunkId id;
  std::string_view key, bytes;
};

// The fewest whole blocks that have 16 tokens.
int64_t chunk_tokens(const Cache& cache);
int64_t chunk_bytes(const Cache& cache, ChunkId id);
// Whether no prefix can reach past the chunk without it.
bool is_required(const Cache& cache, ChunkId id);

// All of these list chunks by rising index. The chunks that a sequence could publish:
std::vector<ChunkId> held_chunks(const Sequence& sequence, TokenIds tokens);
void export_chunk(const Sequence& sequence, ChunkId id, std::string_view key, std::byte* to);

// The chunks of these tokens that are not in memory.
std::vector<ChunkId> lacking_chunks(const Cache& cache, TokenIds tokens, std::string_view salt);
// Those of `offered`, which is sorted, that the longest possible match would use. It readies
// memory for them, until the next Cache::match.
std::vector<ChunkId> wanted_chunks(const Cache& cache, TokenIds tokens, std::string_view salt,
                                   std::span<const ChunkId> offered);
// Publishes them in memory, except the damaged ones, which it returns.
std::vector<ChunkId> import_chunks(const Cache& cache, TokenIds tokens, std::string_view salt,
                                   std::span<const Chunk> chunks);

}  // namespace kvx::persist
