// What stored tokens must agree on with a cache, and what they are made of.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "backend/manager.h"

namespace kvx::persist {

using Fields = std::vector<std::pair<std::string, std::string>>;

// The model, and every option that changes a stored byte, by their Python names. Where layers
// differ, commas part their values.
Fields identity(const Layout& layout);
// Also the sparse options, on which the keys of decoded tokens depend.
Fields prefix_identity(const Layout& layout);

// One of a layer's planes, as [slots, shape...].
struct PlaneSlots {
  const char* name;
  DType dtype;
  std::vector<int64_t> shape;
  int64_t slot_bytes;
  std::byte* data;
  DLDevice memory = {kDLCPU, 0};
};

// Without `pools`, their `data` is null.
std::vector<PlaneSlots> planes_of(const LayerLayout& layer, const LayerPlanes& pools = {});
// The last of those, in a sparse cache.
PlaneSlots importance_of(const LayerLayout& layer, const LayerPlanes& pools = {});

}  // namespace kvx::persist
