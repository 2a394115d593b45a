#include "stored/identity.h"

#include <iomanip>

#include "core/message.h"

namespace kvx::stored {

Fields identity(const Layout& layout) {
  Fields fields{{"model_id", layout.model_id}, {"layers", text(layout.layers.size())}};
  const auto per_layer = [&](std::string name, const auto& value_of) {
    const std::string first = text(value_of(layout.layers[0]));
    std::string all;
    bool differ = false;
    for (const LayerLayout& layer : layout.layers) {
      const std::string own = text(value_of(layer));
      differ |= own != first;
      all += "," + own;
    }
    fields.emplace_back(std::move(name), differ ? all.substr(1) : first);
  };
  per_layer("kv_heads", [](const LayerLayout& layer) { return layer.keys.heads; });
  for (const auto side : {&LayerLayout::keys, &LayerLayout::values}) {
    const std::string name = side == &LayerLayout::keys ? "key" : "value";
    per_layer(name == "key" ? "head_dim" : "value_dim",
              [&](const LayerLayout& layer) { return (layer.*side).dim; });
    per_layer(name + "_format",
              [&](const LayerLayout& layer) { return info((layer.*side).format).name; });
    per_layer(name + "_scale", [&](const LayerLayout& layer) {
      std::string scales;
      for (const float scale : (layer.*side).static_scales) {
        scales += text(" ", std::setprecision(9), scale);
      }
      return scales.empty() ? "none" : scales.substr(1);
    });
    per_layer(name + "_rotate",
              [&](const LayerLayout& layer) { return (layer.*side).rotated ? "true" : "false"; });
  }
  per_layer("window", [&](const LayerLayout& layer) {
    const int64_t window = layout.groups[layer.group].window;
    return window ? text(window) : "none";
  });
  fields.emplace_back("sink_tokens", text(layout.sink_tokens));
  return fields;
}

std::vector<PlaneSlots> planes_of(const LayerLayout& layer, const LayerPools& pools) {
  std::vector<PlaneSlots> planes;
  const auto add = [&](const char* codes, const char* scales, const PoolLayout& side,
                       const Pool& pool) {
    const FormatInfo& format = info(side.format);
    const int64_t width = format.row_bytes(side.dim) / format.code_type.bytes();
    planes.push_back({codes, format.code_type, {side.heads, width}, side.code_bytes(), pool.codes});
    if (!side.has_scale_plane()) return;
    planes.push_back({scales,
                      kFloat32,
                      {side.heads},
                      side.scale_bytes(),
                      reinterpret_cast<std::byte*>(pool.scales)});
  };
  add("keys", "key_scales", layer.keys, pools.keys);
  add("values", "value_scales", layer.values, pools.values);
  return planes;
}

}  // namespace kvx::stored
