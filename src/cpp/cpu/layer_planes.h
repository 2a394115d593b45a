#pragma once

#include <array>

#include "core/manager.h"
#include "cpu/plane.h"

namespace kvx::cpu {

enum PlaneIndex { kKeys, kValues, kKeyScales, kValueScales, kPlanes };

// One layer's planes in host memory.
struct LayerPlanes {
  LayerPlanes(const LayerLayout& layer, int64_t slots_per_block);

  // See KVCacheManager. These four take only the summaries' planes.
  void resize_summaries(int64_t slots, int64_t live_slots);
  void discard_summaries(int64_t first_slot, int64_t slots) noexcept;
  void move_summaries(std::span<const SlotMove> moves) noexcept;
  void clear_summaries() noexcept;
  void foresee(const AttendJob& job) noexcept;
  void spill(const std::string& folder, int64_t live_slots);
  LayerPools pools();
  Buffers buffers(int64_t slots) const;

  LayerLayout layout;
  int64_t block_size;
  std::array<Plane, kPlanes> planes;
  Plane importance, anchors;  // the slots of `anchors` are blocks
};

}  // namespace kvx::cpu
