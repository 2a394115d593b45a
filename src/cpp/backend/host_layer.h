// One layer's planes in the host's memory, for the back ends that compute there.
#pragma once

#include <array>
#include <span>
#include <string>

#include "backend/host_plane.h"
#include "backend/planes.h"

namespace kvx {

// Each call does for one layer what the KVCacheManager's call of that name does. Those that take a
// PlaneIndex act on that plane alone, for managers that treat planes differently or in parallel.
class HostLayer {
 public:
  HostLayer(const LayerLayout& layout, int64_t block_size);

  const LayerLayout& layout() const { return layout_; }
  const HostPlane& plane(int index) const { return planes_[index]; }
  LayerPlanes planes() const;
  Buffers buffers(int64_t slots) const;

  void realloc(int64_t slots, int64_t live_slots);
  void reserve_addresses(int64_t slots, int64_t live_slots) noexcept;
  void discard(int64_t first_slot, int64_t slots) noexcept;
  void spill(const std::string& folder, int64_t live_slots);
  bool is_spilled() const { return planes_[kKeys].is_spilled(); }
  void prefetch_spilled(const AttendJob& job) noexcept;
  // The same for `picks` among the tokens of `whole`, for one KV head, whose blocks are single
  // slots.
  void prefetch_spilled_picks(const Segment& picks, const Segment& whole) noexcept;
  void clear() noexcept;
  // Moves only importance and anchors. Codes and scales are left to the manager's own kernels.
  void move_summaries(std::span<const SlotMove> moves) noexcept;

  void set_plane(int index, HostPlane plane) noexcept { planes_[index] = std::move(plane); }
  void realloc_plane(int index, int64_t slots, int64_t live_slots);
  void populate_plane(int index, int64_t first_slot, int64_t slots) noexcept;
  void discard_plane(int index, int64_t first_slot, int64_t slots) noexcept;
  void move_in_plane(int index, std::span<const SlotMove> moves) noexcept;

 private:
  int64_t rows(int index, int64_t slots) const { return plane_rows(index, slots, block_size_); }
  std::span<HostPlane, kPlanes> token_planes() { return std::span(planes_).first<kPlanes>(); }
  bool is_cheaper_in_order(std::span<const int32_t> slots, int64_t tokens) const;
  void read_ahead(std::span<const int32_t> units, int64_t unit_slots) noexcept;
  bool is_on_disk(std::span<const int32_t> units, int64_t unit_slots) const;

  LayerLayout layout_;
  int64_t block_size_;
  std::array<HostPlane, kAllPlanes> planes_;
};

}  // namespace kvx
