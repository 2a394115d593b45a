#include "persist/chunk_bytes.h"

#include <algorithm>
#include <cstring>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/checksum.h"

namespace kvx::persist {
namespace {

constexpr std::string_view kMagic = "kvxchnk1";
constexpr size_t kChecksumAt = kMagic.size() + kKeyBytes, kPlanesAt = kChecksumAt + 8;

}  // namespace

int64_t blocks_per_chunk(const Layout& layout) { return ceil_div(16, layout.block_size); }

bool is_exact(const Layout& layout, ChunkId id) { return id.group == std::ssize(layout.groups); }

int64_t exact_tokens(const Layout& layout, int64_t index) {
  const int64_t size = blocks_per_chunk(layout) * layout.block_size;
  return std::clamp<int64_t>(layout.exact.first - index * size, 0, size);
}

int64_t bytes_of(const Layout& layout, ChunkId id) {
  int64_t bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    if (layer.group == id.group) bytes += layer.slot_bytes() + layer.importance_bytes();
    if (is_exact(layout, id)) bytes += layer.exact_bytes();
  }
  return kPlanesAt + bytes * (is_exact(layout, id) ? exact_tokens(layout, id.index)
                                                   : blocks_per_chunk(layout) * layout.block_size);
}

bool looks_whole(const Layout& layout, const Chunk& chunk) {
  return std::ssize(chunk.bytes) == bytes_of(layout, chunk.id) && chunk.bytes.starts_with(kMagic) &&
         chunk.bytes.substr(kMagic.size(), kKeyBytes) == chunk.key;
}

ChunkPlanes::ChunkPlanes(core::CacheState& cache, int64_t group)
    : exact_(is_exact(cache.layout, {0, group})),
      block_size_(exact_ ? 1 : cache.layout.block_size) {
  for (int index = 0; index < std::ssize(cache.layout.layers); ++index) {
    const LayerLayout& layer = cache.layout.layers[index];
    if (exact_ ? !layer.has_exact_copy : layer.group != group) continue;
    KVCacheManager& manager = (exact_ ? cache.exact.storage(index) : cache.storage).manager();
    manager.synchronize();
    layers_.push_back(exact_ ? planes_of(cache.exact.layout(index), manager.planes(0))
                             : planes_of(layer, manager.planes(index)));
  }
}

// Calls copy(memory, slots, offset in the chunk, bytes) for each plane and block, and sums the
// chunk's bytes.
template <class Copy>
uint64_t ChunkPlanes::copy_all(std::span<const int32_t> blocks, const void* chunk,
                               const Copy& copy) const {
  Checksum checksum;
  size_t offset = kPlanesAt;
  const size_t each = exact_ ? blocks.size() / layers_.size() : blocks.size();
  for (const std::vector<PlaneSlots>& planes : layers_) {
    for (const PlaneSlots& plane : planes) {
      const int64_t bytes = plane.slot_bytes * block_size_;
      for (const int32_t block : blocks.first(each)) {
        copy(plane.memory, plane.data + block * bytes, offset, bytes);
        checksum.add(static_cast<const std::byte*>(chunk) + offset, bytes);
        offset += bytes;
      }
    }
    if (exact_) blocks = blocks.subspan(each);
  }
  return checksum.value();
}

void ChunkPlanes::write_chunk(std::span<const int32_t> blocks, std::string_view key,
                              std::byte* to) const {
  const uint64_t checksum =
      copy_all(blocks, to, [&](DLDevice memory, std::byte* slots, size_t at, size_t size) {
        get_device(memory).read_bytes(to + at, slots, size);
      });
  std::memcpy(to, kMagic.data(), kMagic.size());
  key.copy(reinterpret_cast<char*>(to) + kMagic.size(), kKeyBytes);
  std::memcpy(to + kChecksumAt, &checksum, sizeof checksum);
}

bool ChunkPlanes::read_chunk(std::span<const int32_t> blocks, std::string_view bytes) const {
  const uint64_t checksum = copy_all(
      blocks, bytes.data(), [&](DLDevice memory, std::byte* slots, size_t at, size_t size) {
        get_device(memory).write_bytes(slots, &bytes[at], size);
      });
  return std::memcmp(&bytes[kChecksumAt], &checksum, sizeof checksum) == 0;
}

}  // namespace kvx::persist
