// A layer's planes as kernels and callers see them, whichever back end has the memory.
#pragma once

#include <array>
#include <memory>

#include "backend/manager.h"

namespace kvx {

// The first kPlanes hold the tokens, and the others their summaries. The rows of anchors are
// blocks.
enum PlaneIndex { kKeys, kValues, kKeyScales, kValueScales, kImportance, kAnchors, kAllPlanes };
inline constexpr int kPlanes = kImportance;

using PlaneAddresses = std::array<std::byte*, kAllPlanes>;

struct PlaneMemory {
  struct Owned {
    std::byte* data;
    std::shared_ptr<const void> owner;
  };

  DLDevice device;
  std::array<Owned, kAllPlanes> planes = {};
};

// 0 for a plane that the layer lacks.
std::array<int64_t, kAllPlanes> row_bytes(const LayerLayout& layer);
// Its static scales are those in `layer`.
LayerPlanes describe_planes(const LayerLayout& layer, int64_t block_size, DLDevice memory,
                            const PlaneAddresses& planes);
// The way back.
PlaneAddresses plane_addresses(const LayerLayout& layer, const LayerPlanes& planes);
// The shapes and types of so many slots, without memory.
Codes code_shapes(const LayerLayout& layer, int64_t slots);
Buffers describe_buffers(const LayerLayout& layer, int64_t slots, const PlaneMemory& memory);

}  // namespace kvx
