// Describing a layer's planes to kernels and to callers, whichever back end has the memory.
#pragma once

#include <array>
#include <memory>

#include "backend/manager.h"

namespace kvx {

// The first kPlanes planes hold a layer's tokens, and the other two hold its summaries.
enum PlaneIndex { kKeys, kValues, kKeyScales, kValueScales, kImportance, kAnchors, kAllPlanes };
inline constexpr int kPlanes = kImportance;

// A plane that a layer lacks has a null address.
using PlaneAddresses = std::array<std::byte*, kAllPlanes>;

// The addresses of a layer's planes, and what keeps each of them valid.
struct PlaneMemory {
  struct Owned {
    std::byte* data;
    std::shared_ptr<const void> owner;
  };

  DLDevice device;
  std::array<Owned, kAllPlanes> planes = {};
};

// Counts a plane's rows for so many slots: anchors have one for each block, and the others one for
// each slot.
constexpr int64_t plane_rows(int plane, int64_t slots, int64_t block_size) {
  return plane == kAnchors ? slots / block_size : slots;
}
// Whether a plane has records of cohorts, whose rows only KVCacheManager::move_centred can move.
inline bool is_centred_plane(const LayerLayout& layer, int plane) {
  return plane == kKeys ? layer.keys.is_centred() : plane == kValues && layer.values.is_centred();
}
// Returns the size of a row in each plane, which is 0 for a plane that the layer lacks.
std::array<int64_t, kAllPlanes> row_bytes(const LayerLayout& layer);

// Describes the planes for kernels. The result points to the static scales in `layer`.
LayerPlanes describe_planes(const LayerLayout& layer, int64_t block_size, DLDevice memory,
                            const PlaneAddresses& planes);
// Returns the addresses that describe_planes was given.
PlaneAddresses plane_addresses(const LayerLayout& layer, const LayerPlanes& planes);
// Returns the shapes and types of the codes and scales of so many slots, without memory.
Codes code_shapes(const LayerLayout& layer, int64_t slots);
// Describes the first `slots` slots for a caller, as tensors that keep the planes alive.
Buffers describe_buffers(const LayerLayout& layer, int64_t slots, const PlaneMemory& memory);

}  // namespace kvx
