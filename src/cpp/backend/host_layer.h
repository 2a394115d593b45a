#pragma once

#include <array>

#include "backend/host_plane.h"
#include "backend/planes.h"

namespace kvx {

// One layer's planes in host memory.
struct HostLayer {
  HostLayer(const LayerLayout& layer, int64_t slots_per_block);

  // See KVCacheManager. These four take only the summaries' planes.
  void resize_summaries(int64_t slots, int64_t live_slots);
  void discard_summaries(int64_t first_slot, int64_t slots) noexcept;
  void move_summaries(std::span<const SlotMove> moves) noexcept;
  void clear_summaries() noexcept;
  void prefetch_spilled(const AttendJob& job) noexcept;
  void spill(const std::string& folder, int64_t live_slots);
  PlaneAddresses addresses() const;
  LayerPlanes describe() const {
    return describe_planes(layout, block_size, {kDLCPU, 0}, addresses());
  }
  Buffers buffers(int64_t slots) const;

  LayerLayout layout;
  int64_t block_size;
  std::array<HostPlane, kPlanes> planes;
  HostPlane importance, anchors;  // the slots of `anchors` are blocks
};

}  // namespace kvx
