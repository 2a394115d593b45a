#include "persist/stored_planes.h"

#include "backend/planes.h"

namespace kvx::persist {
namespace {

// `slot` has the shape of one slot of the plane.
StoredPlane describe(const char* name, const Tensor& slot, void* data, const LayerPlanes& planes) {
  return {.name = name,
          .dtype = slot.dtype,
          .slot_shape = {&slot.shape[1], &slot.shape[slot.ndim]},
          .slot_bytes = row_major_bytes(slot),
          .data = static_cast<std::byte*>(data),
          .memory = planes.keys.memory};
}

}  // namespace

std::vector<StoredPlane> token_planes(const LayerLayout& layer, const LayerPlanes& planes) {
  const Codes slot = code_shapes(layer, 1);
  std::vector<StoredPlane> all{describe("keys", slot.keys, planes.keys.codes, planes)};
  all.back().cohorts = layer.keys.cohorts;
  if (slot.key_scales)
    all.push_back(describe("key_scales", *slot.key_scales, planes.keys.scales, planes));
  all.push_back(describe("values", slot.values, planes.values.codes, planes));
  all.back().cohorts = layer.values.cohorts;
  if (slot.value_scales) {
    all.push_back(describe("value_scales", *slot.value_scales, planes.values.scales, planes));
  }
  return all;
}

StoredPlane importance_plane(const LayerLayout& layer, const LayerPlanes& planes) {
  const Tensor slot(nullptr, kFloat32, {1, layer.keys.heads});
  return describe("importance", slot, planes.summaries.importance, planes);
}

}  // namespace kvx::persist
