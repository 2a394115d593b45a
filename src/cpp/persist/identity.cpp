#include "persist/identity.h"

#include <iomanip>

#include "base/message.h"

namespace kvx::persist {
namespace {

// Returns the one value that all layers have, or else each layer's.
template <class ValueOf>
std::string for_layers(const Layout& layout, const ValueOf& value_of) {
  const std::string first = text(value_of(layout.layers[0]));
  std::string all;
  bool differ = false;
  for (const LayerLayout& layer : layout.layers) {
    const std::string value = text(value_of(layer));
    differ |= value != first;
    all += "," + value;
  }
  return differ ? all.substr(1) : first;
}

std::string scales_text(const std::vector<float>& scales) {
  if (scales.empty()) return "none";
  std::string all;
  for (const float scale : scales) all += text(" ", std::setprecision(9), scale);
  return all.substr(1);
}

// Adds the fields of the keys, or of the values.
void add_side(Fields& fields, const Layout& layout, RowLayout LayerLayout::* side,
              const std::string& prefix, const char* dim_name) {
  const auto add = [&](std::string name, const auto& value_of) {
    fields.emplace_back(std::move(name), for_layers(layout, [&](const LayerLayout& layer) {
                          return value_of(layer.*side);
                        }));
  };
  add(dim_name, [](const RowLayout& rows) { return rows.dim; });
  add(prefix + "format", [](const RowLayout& rows) { return info(rows.format).name; });
  add(prefix + "scale", [](const RowLayout& rows) { return scales_text(rows.static_scales); });
  add(prefix + "rotate", [](const RowLayout& rows) { return rows.rotated ? "true" : "false"; });
}

}  // namespace

Fields identity(const Layout& layout) {
  const auto kv_heads = [](const LayerLayout& layer) { return layer.keys.heads; };
  const auto window = [&](const LayerLayout& layer) {
    const int64_t tokens = layout.layer_groups[layer.layer_group].window;
    return tokens ? text(tokens) : "none";
  };
  const auto exact_tokens = [&](const LayerLayout& layer) {
    return layer.has_exact_copy ? text(layout.exact.first, " ", layout.exact.last) : "none";
  };
  Fields fields{{"model_id", layout.model_id},
                {"layers", text(layout.layers.size())},
                {"kv_heads", for_layers(layout, kv_heads)}};
  add_side(fields, layout, &LayerLayout::keys, "key_", "head_dim");
  add_side(fields, layout, &LayerLayout::values, "value_", "value_dim");
  fields.emplace_back("window", for_layers(layout, window));
  fields.emplace_back("sink_tokens", text(layout.sink_tokens));
  fields.emplace_back("exact_tokens", for_layers(layout, exact_tokens));
  if (layout.cohort_tokens) fields.emplace_back("cohort_tokens", text(layout.cohort_tokens));
  const auto shift = [](const LayerLayout& layer) { return layer.shift ? "true" : "false"; };
  if (!layout.ropes.empty()) fields.emplace_back("shift", for_layers(layout, shift));
  return fields;
}

Fields prefix_identity(const Layout& layout) {
  Fields fields = identity(layout);
  if (!layout.sparse) return fields;
  // A new field of these options does not compile here until it has a place in the text.
  const auto& [anchor, samples, rule] = *layout.sparse;
  const auto& [retrieval, pick, init, local, layer_step, token_step, layer_offset, threshold] =
      rule;
  std::string numbers = text(layout.block_size);
  for (const int64_t number :
       {static_cast<int64_t>(anchor), samples, static_cast<int64_t>(retrieval), pick, init, local,
        layer_step, token_step, layer_offset}) {
    numbers += text(" ", number);
  }
  if (layout.has_sketches()) numbers += text(" ", std::setprecision(17), threshold);
  fields.emplace_back("sparse", numbers);
  return fields;
}

std::string former_model_id(std::string model_id) {
  constexpr std::string_view kMark = ".kvx2-";
  constexpr size_t kDigits = 16;
  // A user may have added to the id, so the second part need not be at its end.
  const size_t start = model_id.find(kMark);
  if (start != std::string::npos) model_id.erase(start, kMark.size() + kDigits);
  return model_id;
}

}  // namespace kvx::persist
