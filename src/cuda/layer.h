#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/device.h"
#include "backend/planes.h"
#include "cuda/plane.h"
#include "cuda/work.h"

namespace kvx::cuda {

// One layer's planes on the GPU or, once it has spilled, the CPU manager that has them.
class Layer {
 public:
  Layer(Work& work, const LayerLayout& layer, int64_t block_size);

  // Null until it spills. The layer is its layer 0.
  KVCacheManager* host() const { return host_.get(); }
  // The others are for a layer on the GPU. See KVCacheManager.
  void grow(Work& work, int64_t slots, int64_t live_slots);
  void spill(Work& work, const Layout& layout, const std::string& folder, int64_t live_slots);
  void clear(bool is_done) noexcept;  // see Plane
  LayerPlanes planes();
  PlaneMemory memory() const;
  bool has(const PlaneMemory& earlier) const;
  void list_planes(std::vector<MovedPlane>& planes) const;

  const LayerLayout layout;

 private:
  int64_t rows(int plane, int64_t slots) const {
    return plane == kAnchors ? slots / block_size_ : slots;
  }

  const DLDevice device_;
  const int64_t block_size_;
  int64_t slots_ = 0;
  std::vector<Plane> planes_;            // by PlaneIndex
  Memory static_scales_;                 // the keys', then the values'
  std::unique_ptr<Layout> host_layout_;  // of this layer alone
  std::unique_ptr<KVCacheManager> host_;
};

}  // namespace kvx::cuda
