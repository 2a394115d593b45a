// Which of a layer's planes go into snapshots and chunks, and in which order.
#pragma once

#include <vector>

#include "backend/manager.h"
#include "base/host_tensor.h"

namespace kvx::persist {

struct StoredPlane {
  const char* name;
  DType dtype;
  std::vector<int64_t> slot_shape;
  int64_t slot_bytes;
  std::byte* data;
  DLDevice memory = kHost;  // whose address `data` is
  Cohorts cohorts = {};     // of centred rows, whose bytes must be taken in whole cohorts
};

// Lists the codes and scales. With empty `planes`, their `data` is null.
std::vector<StoredPlane> token_planes(const LayerLayout& layer, const LayerPlanes& planes);
// The importance follows those. Its `data` is also null in a cache that keeps none.
StoredPlane importance_plane(const LayerLayout& layer, const LayerPlanes& planes);

}  // namespace kvx::persist
