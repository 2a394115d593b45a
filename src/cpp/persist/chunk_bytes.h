// The bytes of one chunk. docs/storage-formats.md describes them.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "cache/state.h"
#include "persist/chunks.h"
#include "persist/identity.h"

namespace kvx::persist {

int64_t blocks_per_chunk(const Layout& layout);
// Whether it is the group after the last, which holds the exact copies of the first tokens.
bool is_exact(const Layout& layout, ChunkId id);
// How many tokens such a chunk has.
int64_t exact_tokens(const Layout& layout, int64_t index);
int64_t bytes_of(const Layout& layout, ChunkId id);
// All but the checksum.
bool looks_whole(const Layout& layout, const Chunk& chunk);

// The planes of a group's chunks, until one grows. `blocks` are a chunk's own or, for exact copies,
// each layer's slots in turn.
class ChunkPlanes {
 public:
  ChunkPlanes(core::CacheState& cache, int64_t group);

  void write_chunk(std::span<const int32_t> blocks, std::string_view key, std::byte* to) const;
  // Returns whether the checksum matches.
  bool read_chunk(std::span<const int32_t> blocks, std::string_view bytes) const;

 private:
  template <class Copy>
  uint64_t copy_all(std::span<const int32_t> blocks, const void* chunk, const Copy& copy) const;

  std::vector<std::vector<PlaneSlots>> layers_;
  const bool exact_;
  const int64_t block_size_;
};

}  // namespace kvx::persist
