// Published prefixes as the chunks of a prefix store. The keys and the stores are Python's.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kvx/cache.h"

namespace kvx::persist {

inline constexpr size_t kKeyBytes = 32;

// Names the chunk that holds one part of the index-th run of `chunk_tokens` tokens. The part is a
// layer group or, for the number after the last of those, the exact copies of the first tokens.
struct ChunkId {
  int64_t index;
  int64_t part;
};

struct Chunk {
  ChunkId id;
  std::string_view key;
  std::string_view bytes;
};

// The tokens in a chunk, which has the fewest whole blocks that hold 16.
int64_t chunk_tokens(const Cache& cache);
int64_t chunk_bytes(const Cache& cache, ChunkId id);
// Whether no prefix can reach past the chunk without it.
bool is_required(const Cache& cache, ChunkId id);

// A prefix that is looked for. If any layer is centred, its chunks are those of one sequence's
// frames.
struct Prefix {
  TokenIds tokens;
  std::string_view salt;
  std::span<const uint8_t> frames;
};

// The size of a sequence's frames, which is 0 if no layer is centred, and their bytes.
int64_t frames_size(const Cache& cache);
std::vector<uint8_t> frames_of(const Sequence& sequence);

// Every list below has its chunks by rising index.

// Lists the chunks that a sequence could publish.
std::vector<ChunkId> held_chunks(const Sequence& sequence, TokenIds tokens);
void export_chunk(const Sequence& sequence, ChunkId id, std::string_view key, std::byte* to);

// Lists the chunks of the prefix that are not in memory. Without frames, any will do.
std::vector<ChunkId> lacking_chunks(const Cache& cache, const Prefix& prefix);
// Lists those of `offered`, which is sorted, that the longest possible match would use. It readies
// memory for them, until the next Cache::match.
std::vector<ChunkId> wanted_chunks(const Cache& cache, const Prefix& prefix,
                                   std::span<const ChunkId> offered);
// Publishes the chunks in memory, except the damaged ones, which it returns.
std::vector<ChunkId> import_chunks(const Cache& cache, const Prefix& prefix,
                                   std::span<const Chunk> chunks);

}  // namespace kvx::persist
