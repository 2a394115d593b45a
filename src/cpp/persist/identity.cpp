#include "persist/identity.h"

#include <iomanip>

#include "backend/planes.h"
#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::persist {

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
  per_layer("exact_tokens", [&](const LayerLayout& layer) {
    return layer.has_exact_copy ? text(layout.exact.first, " ", layout.exact.last) : "none";
  });
  return fields;
}

Fields prefix_identity(const Layout& layout) {
  Fields fields = identity(layout);
  if (!layout.sparse) return fields;
  const auto& [anchor, samples, rule] = *layout.sparse;
  std::string numbers = text(layout.block_size);
  for (const int64_t number :
       {int64_t{static_cast<int>(anchor)}, samples, int64_t{static_cast<int>(rule.retrieval)},
        rule.pick_tokens, rule.init_tokens, rule.local_tokens, rule.layer_step, rule.token_step,
        rule.layer_offset}) {
    numbers += text(" ", number);
  }
  fields.emplace_back("sparse", numbers);
  return fields;
}

std::vector<PlaneSlots> planes_of(const LayerLayout& layer, const LayerPlanes& pools) {
  std::vector<PlaneSlots> planes;
  const Codes shapes = code_shapes(layer, 1);
  const auto add = [&](const char* name, const Tensor& slot, void* data) {
    planes.push_back({name,
                      slot.dtype,
                      {&slot.shape[1], &slot.shape[slot.ndim]},
                      row_major_bytes(slot),
                      static_cast<std::byte*>(data),
                      pools.keys.memory});
  };
  add("keys", shapes.keys, pools.keys.codes);
  if (shapes.key_scales) add("key_scales", *shapes.key_scales, pools.keys.scales);
  add("values", shapes.values, pools.values.codes);
  if (shapes.value_scales) add("value_scales", *shapes.value_scales, pools.values.scales);
  if (layer.importance_bytes()) planes.push_back(importance_of(layer, pools));
  return planes;
}

PlaneSlots importance_of(const LayerLayout& layer, const LayerPlanes& pools) {
  return {"importance",
          kFloat32,
          {layer.keys.heads},
          layer.keys.heads * int64_t{sizeof(float)},
          reinterpret_cast<std::byte*>(pools.summaries.importance),
          pools.keys.memory};
}

}  // namespace kvx::persist
