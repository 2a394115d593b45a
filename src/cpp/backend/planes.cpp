#include "backend/planes.h"

namespace kvx {
namespace {

StoredRows describe_rows(const RowLayout& layout, int64_t block_size, DLDevice memory,
                         std::byte* codes, std::byte* scales) {
  StoredRows stored{.format = layout.format,
                    .rotated = layout.rotated,
                    .heads = layout.heads,
                    .dim = layout.dim,
                    .block_size = block_size,
                    .codes = codes,
                    .block_stride = block_size * layout.code_bytes(),
                    .slot_stride = layout.code_bytes(),
                    .head_stride = layout.row_bytes(),
                    .cohorts = layout.cohorts,
                    .memory = memory};
  if (layout.has_scale_plane()) {
    stored.scales = reinterpret_cast<float*>(scales);
    stored.scale_block_stride = block_size * layout.heads;
    stored.scale_slot_stride = layout.heads;
  } else if (!layout.static_scales.empty()) {
    // The cast is safe, as no kernel writes static scales.
    stored.scales = const_cast<float*>(layout.static_scales.data());
  }
  return stored;
}

std::byte* scale_plane_address(const RowLayout& layout, const StoredRows& stored) {
  return layout.has_scale_plane() ? reinterpret_cast<std::byte*>(stored.scales) : nullptr;
}

Tensor shape_of_codes(const RowLayout& layout, int64_t slots) {
  const FormatInfo& format = info(layout.format);
  const int64_t row_elements = layout.row_bytes() / format.code_type.bytes();
  return Tensor(nullptr, format.code_type, {slots, layout.heads, row_elements});
}

std::optional<Tensor> shape_of_scales(const RowLayout& layout, int64_t slots) {
  if (!layout.has_scale_plane()) return std::nullopt;
  return Tensor(nullptr, kFloat32, {slots, layout.heads});
}

// Exports a layer's keys, or its values.
Planes export_planes(const RowLayout& layout, int64_t slots, const PlaneMemory& memory,
                     PlaneIndex code_plane, PlaneIndex scale_plane) {
  const auto point_to_plane = [&](Tensor& tensor, PlaneIndex plane) {
    tensor.data = memory.planes[plane].data;
    tensor.device = memory.device;
    tensor.owner = memory.planes[plane].owner;
  };
  Planes planes{.format = layout.format,
                .rotated = layout.rotated,
                .codes = shape_of_codes(layout, slots),
                .scales = shape_of_scales(layout, slots),
                .static_scales = layout.static_scales};
  point_to_plane(planes.codes, code_plane);
  if (planes.scales) point_to_plane(*planes.scales, scale_plane);
  return planes;
}

}  // namespace

std::array<int64_t, kAllPlanes> row_bytes(const LayerLayout& layer) {
  std::array<int64_t, kAllPlanes> bytes;
  bytes[kKeys] = layer.keys.code_bytes();
  bytes[kValues] = layer.values.code_bytes();
  bytes[kKeyScales] = layer.keys.scale_bytes();
  bytes[kValueScales] = layer.values.scale_bytes();
  bytes[kImportance] = layer.importance_bytes();
  bytes[kAnchors] = layer.summaries.block_bytes;
  return bytes;
}

LayerPlanes describe_planes(const LayerLayout& layer, int64_t block_size, DLDevice memory,
                            const PlaneAddresses& planes) {
  Summaries summaries = layer.summaries;
  summaries.anchors = planes[kAnchors];
  summaries.importance = reinterpret_cast<float*>(planes[kImportance]);
  return {.keys = describe_rows(layer.keys, block_size, memory, planes[kKeys], planes[kKeyScales]),
          .values = describe_rows(layer.values, block_size, memory, planes[kValues],
                                  planes[kValueScales]),
          .summaries = summaries};
}

PlaneAddresses plane_addresses(const LayerLayout& layer, const LayerPlanes& planes) {
  PlaneAddresses addresses;
  addresses[kKeys] = planes.keys.codes;
  addresses[kValues] = planes.values.codes;
  addresses[kKeyScales] = scale_plane_address(layer.keys, planes.keys);
  addresses[kValueScales] = scale_plane_address(layer.values, planes.values);
  addresses[kImportance] = reinterpret_cast<std::byte*>(planes.summaries.importance);
  addresses[kAnchors] = planes.summaries.anchors;
  return addresses;
}

Codes code_shapes(const LayerLayout& layer, int64_t slots) {
  return {.keys = shape_of_codes(layer.keys, slots),
          .values = shape_of_codes(layer.values, slots),
          .key_scales = shape_of_scales(layer.keys, slots),
          .value_scales = shape_of_scales(layer.values, slots)};
}

Buffers describe_buffers(const LayerLayout& layer, int64_t slots, const PlaneMemory& memory) {
  return {.keys = export_planes(layer.keys, slots, memory, kKeys, kKeyScales),
          .values = export_planes(layer.values, slots, memory, kValues, kValueScales)};
}

}  // namespace kvx
