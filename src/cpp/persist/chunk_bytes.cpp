#include "persist/chunk_bytes.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/checksum.h"

namespace kvx::persist {
namespace {

constexpr int64_t kLeastChunkTokens = 16;
constexpr std::string_view kMagic = "kvxchnk1";
constexpr size_t kKeyOffset = kMagic.size();
constexpr size_t kChecksumOffset = kKeyOffset + kKeyBytes;
constexpr size_t kPlanesOffset = kChecksumOffset + sizeof(uint64_t);

}  // namespace

int64_t blocks_per_chunk(const Layout& layout) {
  return ceil_div(kLeastChunkTokens, layout.block_size);
}

bool is_exact(const Layout& layout, ChunkId id) { return id.part == core::exact_part(layout); }

core::TokenRange tokens_in(const Layout& layout, ChunkId id) {
  const int64_t size = blocks_per_chunk(layout) * layout.block_size;
  core::TokenRange tokens{id.index * size, (id.index + 1) * size};
  if (is_exact(layout, id)) tokens.end = std::clamp(layout.exact.first, tokens.begin, tokens.end);
  return tokens;
}

int64_t bytes_of(const Layout& layout, ChunkId id) {
  int64_t token_bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    if (layer.layer_group == id.part) token_bytes += layer.slot_bytes() + layer.importance_bytes();
    if (is_exact(layout, id)) token_bytes += layer.exact_bytes();
  }
  return kPlanesOffset + token_bytes * tokens_in(layout, id).size();
}

bool looks_whole(const Layout& layout, const Chunk& chunk) {
  return std::ssize(chunk.bytes) == bytes_of(layout, chunk.id) && chunk.bytes.starts_with(kMagic) &&
         chunk.bytes.substr(kKeyOffset, kKeyBytes) == chunk.key;
}

ChunkCopier::ChunkCopier(core::CacheState& cache, int64_t part)
    : is_exact_(part == core::exact_part(cache.layout())),
      block_size_(is_exact_ ? 1 : cache.layout().block_size) {
  for (int index = 0; index < std::ssize(cache.layout().layers); ++index) {
    const LayerLayout& layer = cache.layout().layers[index];
    if (is_exact_ && layer.has_exact_copy) {
      cache.exact().manager(index).synchronize();
      layers_.push_back(token_planes(cache.exact().layout(index), cache.exact().planes(index)));
    } else if (layer.layer_group == part) {
      cache.storage().manager().synchronize();
      const LayerPlanes planes = cache.storage().manager().planes(index);
      layers_.push_back(token_planes(layer, planes));
      if (layer.importance_bytes()) layers_.back().push_back(importance_plane(layer, planes));
    }
  }
}

// Calls copy(device, place in a plane, offset in the chunk, bytes) for each plane and block, and
// returns the checksum of the chunk's bytes.
template <class Copy>
uint64_t ChunkCopier::copy_all(std::span<const int32_t> blocks, const void* chunk,
                               const Copy& copy) const {
  Checksum checksum;
  size_t offset = kPlanesOffset;
  const size_t blocks_per_layer = is_exact_ ? blocks.size() / layers_.size() : blocks.size();
  for (const std::vector<StoredPlane>& planes : layers_) {
    for (const StoredPlane& plane : planes) {
      Device& device = get_device(plane.memory);
      const int64_t bytes = plane.slot_bytes * block_size_;
      for (const int32_t block : blocks.first(blocks_per_layer)) {
        copy(device, plane.data + block * bytes, offset, bytes);
        checksum.add(static_cast<const std::byte*>(chunk) + offset, bytes);
        offset += bytes;
      }
    }
    if (is_exact_) blocks = blocks.subspan(blocks_per_layer);
  }
  return checksum.value();
}

void ChunkCopier::write_chunk(std::span<const int32_t> blocks, std::string_view key,
                              std::byte* chunk) const {
  const uint64_t checksum =
      copy_all(blocks, chunk, [&](Device& device, std::byte* slots, size_t offset, int64_t bytes) {
        device.read_bytes(chunk + offset, slots, bytes);
      });
  std::memcpy(chunk, kMagic.data(), kMagic.size());
  key.copy(reinterpret_cast<char*>(chunk) + kKeyOffset, kKeyBytes);
  std::memcpy(chunk + kChecksumOffset, &checksum, sizeof checksum);
}

bool ChunkCopier::read_chunk(std::span<const int32_t> blocks, std::string_view chunk) const {
  const uint64_t checksum = copy_all(
      blocks, chunk.data(), [&](Device& device, std::byte* slots, size_t offset, int64_t bytes) {
        device.write_bytes(slots, &chunk[offset], bytes);
      });
  return std::memcmp(&chunk[kChecksumOffset], &checksum, sizeof checksum) == 0;
}

}  // namespace kvx::persist
