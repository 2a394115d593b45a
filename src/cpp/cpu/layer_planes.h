#pragma once

#include <array>

#include "core/manager.h"
#include "cpu/plane.h"

namespace kvx::cpu {

enum PlaneIndex { kKeys, kValues, kKeyScales, kValueScales, kPlanes };

// One layer's planes in host memory.
struct LayerPlanes {
  LayerPlanes(const LayerLayout& layer, int64_t slots_per_block);

  // See KVCacheManager.
  void spill(const std::string& folder, int64_t live_slots);
  LayerPools pools();
  Buffers buffers(int64_t slots) const;

  LayerLayout layout;
  int64_t block_size;
  std::array<Plane, kPlanes> planes;
};

}  // namespace kvx::cpu
