// The options of a cache, their defaults, and the names that they can take.
#include "backend/limits.h"
#include "base/message.h"
#include "bindings/parts.h"
#include "cache/sparse/sparse_override.h"

namespace kvx::python {
namespace {

nb::tuple name_tuple(std::span<const std::string_view> names) {
  nb::list list;
  for (const std::string_view name : names) list.append(name);
  return nb::tuple(list);
}

void make_encoding(Encoding* self, int64_t dim, std::string_view format,
                   std::vector<float> static_scales, std::optional<bool> rotate) {
  new (self) Encoding{dim, parse_format(format), std::move(static_scales), rotate};
}

void make_sparse_options(SparseOptions* self, std::string_view anchor, std::string_view retrieval,
                         int64_t pick_tokens, int64_t init_tokens, int64_t local_tokens,
                         int64_t anchor_samples, int64_t layer_step, int64_t token_step,
                         int64_t layer_offset, double threshold) {
  const SparseRule rule{.retrieval = core::enum_named<Retrieval>(core::kRetrievalNames, retrieval),
                        .pick_tokens = pick_tokens,
                        .init_tokens = init_tokens,
                        .local_tokens = local_tokens,
                        .layer_step = layer_step,
                        .token_step = token_step,
                        .layer_offset = layer_offset,
                        .threshold = threshold};
  new (self) SparseOptions{.anchor = core::enum_named<Anchor>(core::kAnchorNames, anchor),
                           .anchor_samples = anchor_samples,
                           .rule = rule};
}

nb::dict sparse_defaults(const SparseOptions& options) {
  nb::dict defaults;
  defaults["anchor"] = core::name_of(options.anchor);
  defaults["retrieval"] = core::name_of(options.rule.retrieval);
  defaults["pick_tokens"] = options.rule.pick_tokens;
  defaults["init_tokens"] = options.rule.init_tokens;
  defaults["local_tokens"] = options.rule.local_tokens;
  defaults["anchor_samples"] = options.anchor_samples;
  defaults["layer_step"] = options.rule.layer_step;
  defaults["token_step"] = options.rule.token_step;
  defaults["layer_offset"] = options.rule.layer_offset;
  defaults["threshold"] = options.rule.threshold;
  return defaults;
}

std::vector<std::string_view> format_names() {
  std::vector<std::string_view> names;
  for (const FormatInfo& format : kFormats) names.push_back(format.name);
  return names;
}

}  // namespace

void bind_options(nb::module_& module) {
  nb::class_<Encoding>(module, "Encoding")
      .def("__init__", make_encoding, nb::kw_only(), "dim"_a, "format"_a, "static_scales"_a,
           "rotate"_a.none());
  nb::class_<Rope>(module, "Rope").def(nb::init<std::vector<double>, bool>());
  nb::class_<LayerOptions>(module, "LayerOptions")
      .def(nb::init<int64_t, Encoding, Encoding, std::optional<int64_t>, std::optional<Rope>>(),
           nb::kw_only(), "kv_heads"_a, "keys"_a, "values"_a, "window"_a.none(), "shift"_a.none());
  nb::class_<SparseOptions>(module, "SparseOptions")
      .def("__init__", make_sparse_options, nb::kw_only(), "anchor"_a, "retrieval"_a,
           "pick_tokens"_a, "init_tokens"_a, "local_tokens"_a, "anchor_samples"_a, "layer_step"_a,
           "token_step"_a, "layer_offset"_a, "threshold"_a);

  module.attr("DEFAULT_FORMAT") = KVX_DEFAULT_FORMAT_;
  module.attr("DEFAULT_DEVICE") = KVX_DEFAULT_DEVICE_;
  module.attr("DEFAULT_MAX_ROLLBACK") = KVX_DEFAULT_MAX_ROLLBACK_;
  module.attr("DEFAULT_PLAN_QUERIES") = KVX_DEFAULT_PLAN_QUERIES_;
  module.attr("SPARSE_DEFAULTS") = sparse_defaults({});
  module.attr("SKETCH_DEFAULTS") = sparse_defaults(SparseOptions::sketch());
  module.attr("SKETCH_TOKENS") = kSketchTokens;
  module.attr("MAX_LAYERS") = kMaxLayers;

  module.attr("ANCHORS") = name_tuple(core::kAnchorNames);
  module.attr("RETRIEVALS") = name_tuple(core::kRetrievalNames);
  module.def("default_block_size", [](std::string_view format) {
    return info(parse_format(format)).is_centred() ? kMostCohortTokens : KVX_DEFAULT_BLOCK_SIZE_;
  });
  module.def("has_exact_tokens",
             [](std::string_view format) { return info(parse_format(format)).keeps_exact_tokens; });
  module.def("precision_name",
             [](std::string_view name) { return precision_name(parse_precision(name)); });
  module.def("format_names", format_names);
  module.def("format_name", [](std::string_view name) { return format_name(parse_format(name)); });
}

}  // namespace kvx::python
