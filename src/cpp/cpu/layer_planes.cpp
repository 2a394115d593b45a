#include "cpu/layer_planes.h"

namespace kvx::cpu {
namespace {

Pool describe(PoolLayout& layout, int64_t block_size, const Plane& codes, const Plane& scales) {
  Pool pool{.format = layout.format,
            .rotated = layout.rotated,
            .heads = layout.heads,
            .dim = layout.dim,
            .block_size = block_size,
            .codes = codes.data(),
            .block_stride = block_size * layout.code_bytes(),
            .slot_stride = layout.code_bytes(),
            .head_stride = info(layout.format).row_bytes(layout.dim)};
  if (layout.has_scale_plane()) {
    pool.scales = reinterpret_cast<float*>(scales.data());
    pool.scale_block_stride = block_size * layout.heads;
    pool.scale_slot_stride = layout.heads;
  } else if (!layout.static_scales.empty()) {
    pool.scales = layout.static_scales.data();
  }
  return pool;
}

Planes share(const PoolLayout& layout, int64_t slots, const Plane& codes, const Plane& scales) {
  const FormatInfo& format = info(layout.format);
  const int64_t width = format.row_bytes(layout.dim) / format.code_type.bytes();
  Planes planes{layout.format, layout.rotated,
                Tensor(codes.data(), format.code_type, {slots, layout.heads, width}), std::nullopt,
                layout.static_scales};
  planes.codes.owner = codes.share();
  if (layout.has_scale_plane()) {
    planes.scales = Tensor(scales.data(), kFloat32, {slots, layout.heads});
    planes.scales->owner = scales.share();
  }
  return planes;
}

}  // namespace

LayerPlanes::LayerPlanes(const LayerLayout& layer, int64_t slots_per_block)
    : layout(layer),
      block_size(slots_per_block),
      planes{Plane(layer.keys.code_bytes()), Plane(layer.values.code_bytes()),
             Plane(layer.keys.scale_bytes()), Plane(layer.values.scale_bytes())} {}

void LayerPlanes::spill(const std::string& folder, int64_t live_slots) {
  std::array<Plane, kPlanes> moved = planes;
  for (Plane& plane : moved) plane = plane.spilled(folder, live_slots);
  planes = std::move(moved);
}

LayerPools LayerPlanes::pools() {
  return {describe(layout.keys, block_size, planes[kKeys], planes[kKeyScales]),
          describe(layout.values, block_size, planes[kValues], planes[kValueScales])};
}

Buffers LayerPlanes::buffers(int64_t slots) const {
  return {share(layout.keys, slots, planes[kKeys], planes[kKeyScales]),
          share(layout.values, slots, planes[kValues], planes[kValueScales])};
}

}  // namespace kvx::cpu
