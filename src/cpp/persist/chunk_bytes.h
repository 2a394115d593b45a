// The bytes of one chunk. docs/storage-formats.md describes them.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "cache/state.h"
#include "persist/chunks.h"
#include "persist/stored_planes.h"

namespace kvx::persist {

int64_t blocks_per_chunk(const Layout& layout);
// Whether the chunk holds exact copies, and not the tokens of a layer group.
bool is_exact(const Layout& layout, ChunkId id);
// The tokens that a chunk holds. One of exact copies has only those among the first tokens.
core::TokenRange tokens_in(const Layout& layout, ChunkId id);
int64_t bytes_of(const Layout& layout, ChunkId id);
// Checks all but the checksum.
bool looks_whole(const Layout& layout, const Chunk& chunk);

// Copies between chunks of one part and the planes, and is valid until those grow. `blocks` are a
// chunk's own blocks or, for exact copies, a list of their slots.
class ChunkCopier {
 public:
  ChunkCopier(core::CacheState& cache, int64_t part);

  void write_chunk(std::span<const int32_t> blocks, std::string_view key, std::byte* chunk) const;
  // Returns whether the checksum matches.
  bool read_chunk(std::span<const int32_t> blocks, std::string_view chunk) const;

 private:
  template <class Copy>
  uint64_t copy_all(std::span<const int32_t> blocks, const void* chunk, const Copy& copy) const;

  const bool is_exact_;
  const int64_t block_size_;
  std::vector<std::vector<StoredPlane>> layers_;
};

}  // namespace kvx::persist
