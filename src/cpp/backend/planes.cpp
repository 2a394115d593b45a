#include "backend/planes.h"

namespace kvx {

std::array<int64_t, kAllPlanes> row_bytes(const LayerLayout& layer) {
  return {layer.keys.code_bytes(),    layer.values.code_bytes(), layer.keys.scale_bytes(),
          layer.values.scale_bytes(), layer.importance_bytes(),  layer.summaries.block_bytes};
}

LayerPlanes describe_planes(const LayerLayout& layer, int64_t block_size, DLDevice memory,
                            const PlaneAddresses& planes) {
  const auto describe = [&](const RowLayout& layout, std::byte* codes, std::byte* scales) {
    StoredRows pool{.format = layout.format,
                    .rotated = layout.rotated,
                    .heads = layout.heads,
                    .dim = layout.dim,
                    .block_size = block_size,
                    .codes = codes,
                    .block_stride = block_size * layout.code_bytes(),
                    .slot_stride = layout.code_bytes(),
                    .head_stride = info(layout.format).row_bytes(layout.dim),
                    .memory = memory};
    if (layout.has_scale_plane()) {
      pool.scales = reinterpret_cast<float*>(scales);
      pool.scale_block_stride = block_size * layout.heads;
      pool.scale_slot_stride = layout.heads;
    } else if (!layout.static_scales.empty()) {
      pool.scales = const_cast<float*>(layout.static_scales.data());  // no kernel writes those
    }
    return pool;
  };
  Summaries summaries = layer.summaries;
  summaries.anchors = planes[kAnchors];
  summaries.importance = reinterpret_cast<float*>(planes[kImportance]);
  return {describe(layer.keys, planes[kKeys], planes[kKeyScales]),
          describe(layer.values, planes[kValues], planes[kValueScales]), summaries};
}

PlaneAddresses plane_addresses(const LayerLayout& layer, const LayerPlanes& planes) {
  const auto scales = [](const RowLayout& layout, const StoredRows& stored) {
    return layout.has_scale_plane() ? reinterpret_cast<std::byte*>(stored.scales) : nullptr;
  };
  return {planes.keys.codes,
          planes.values.codes,
          scales(layer.keys, planes.keys),
          scales(layer.values, planes.values),
          reinterpret_cast<std::byte*>(planes.summaries.importance),
          planes.summaries.anchors};
}

Codes code_shapes(const LayerLayout& layer, int64_t slots) {
  const auto codes = [&](const RowLayout& pool) {
    const FormatInfo& format = info(pool.format);
    return Tensor(nullptr, format.code_type,
                  {slots, pool.heads, format.row_bytes(pool.dim) / format.code_type.bytes()});
  };
  const auto scales = [&](const RowLayout& pool) -> std::optional<Tensor> {
    if (!pool.has_scale_plane()) return std::nullopt;
    return Tensor(nullptr, kFloat32, {slots, pool.heads});
  };
  return {codes(layer.keys), codes(layer.values), scales(layer.keys), scales(layer.values)};
}

Buffers describe_buffers(const LayerLayout& layer, int64_t slots, const PlaneMemory& memory) {
  const auto placed = [&](Tensor tensor, int plane) {
    tensor.data = memory.planes[plane].data;
    tensor.device = memory.device;
    tensor.owner = memory.planes[plane].owner;
    return tensor;
  };
  const auto side = [&](const RowLayout& pool, const Tensor& codes,
                        const std::optional<Tensor>& scales, int plane) {
    return Planes{pool.format, pool.rotated, placed(codes, plane),
                  scales ? std::optional(placed(*scales, plane + kKeyScales)) : std::nullopt,
                  pool.static_scales};
  };
  const Codes shapes = code_shapes(layer, slots);
  return {side(layer.keys, shapes.keys, shapes.key_scales, kKeys),
          side(layer.values, shapes.values, shapes.value_scales, kValues)};
}

}  // namespace kvx
