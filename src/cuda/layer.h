// One layer of a cache on a GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/device.h"
#include "backend/planes.h"
#include "cuda/plane.h"
#include "cuda/work.h"

namespace kvx::cuda {

// Holds the layer's planes on the GPU or, once it has spilled, the CPU manager that has them.
class Layer {
 public:
  // What that manager calls the only layer that it has.
  static constexpr int kHostLayer = 0;

  Layer(Work& work, const LayerLayout& layer, int64_t block_size);

  // Returns null until the layer spills.
  KVCacheManager* host() const { return host_.get(); }
  void clear(PendingWork pending) noexcept;

  // The remaining functions are for a layer that has not spilled. See KVCacheManager.
  void grow(Work& work, int64_t slots, int64_t live_slots);
  void spill(Work& work, const Layout& cache_layout, const std::string& folder, int64_t live_slots);
  LayerPlanes planes();
  PlaneMemory memory() const;
  // Whether no plane has moved since `memory` returned `earlier`.
  bool is_still_at(const PlaneMemory& earlier) const;
  // Appends the planes that the layer has, as the kernel that moves slots takes them.
  void list_planes(std::vector<MovedPlane>& planes) const;

  const LayerLayout layout;

 private:
  int64_t rows(int plane, int64_t slots) const { return plane_rows(plane, slots, block_size_); }

  const DLDevice device_;
  const int64_t block_size_;
  int64_t slots_ = 0;
  std::vector<Plane> planes_;            // by PlaneIndex
  Memory static_scales_;                 // those of the keys, then those of the values
  std::unique_ptr<Layout> host_layout_;  // must outlive host_
  std::unique_ptr<KVCacheManager> host_;
};

}  // namespace kvx::cuda
