#include "backend/layout.h"

#include <algorithm>
#include <cmath>

#include "backend/limits.h"
#include "base/message.h"

namespace kvx {
namespace {

// What the options of keys, or of values, are called in messages.
struct Names {
  const char *dim, *format, *scale;
};

void check_size(const char* name, int64_t value, int64_t limit, int64_t least = 1) {
  check_within("Cache", name, value, least, limit);
}

std::vector<float> scales_per_head(const Encoding& encoding, int64_t heads, size_t layer,
                                   const Names& names) {
  const FormatInfo& format = info(encoding.format);
  std::vector<float> scales = encoding.static_scales;
  if (scales.empty()) return std::vector<float>(format.scaling == Scaling::kOne ? heads : 0, 1.0f);
  if (format.scaling == Scaling::kNone) {
    fail("Cache: ", names.scale, " is given, but layer ", layer, "'s ", names.format, " is ",
         format.name, ", which takes no static scale. Use int8 or fp8, or give no scale there.");
  }
  if (scales.size() != 1 && std::ssize(scales) != heads) {
    fail("Cache: ", names.scale, " has ", scales.size(), " numbers for layer ", layer,
         ". Give one number, or one for each of its ", heads, " heads.");
  }
  for (float scale : scales) {
    // The bounds keep every code times its scale a finite, normal float.
    if (!(scale >= 1e-30f && scale <= 1e30f)) {
      fail("Cache: ", names.scale, " is ", scale, " in layer ", layer,
           " but must be a positive number from 1e-30 to 1e30.");
    }
  }
  scales.resize(heads, float{scales[0]});
  return scales;
}

RowLayout resolve(const Encoding& encoding, int64_t heads, size_t layer, const Names& names) {
  check_size(names.dim, encoding.dim, kMaxDim);
  const std::string_view name = format_name(encoding.format);
  const FormatInfo& format = info(encoding.format);
  if (!format.takes_size(encoding.dim)) {
    fail("Cache: ", name, " needs a multiple of ", kGroupValues, " values in a head, but layer ",
         layer, "'s ", names.dim, " is ", encoding.dim, ". Use int8 or int4, which take any size.");
  }
  RowLayout pool{encoding.format, static_cast<int>(heads), static_cast<int>(encoding.dim), false,
                 scales_per_head(encoding, heads, layer, names)};
  pool.rotated = encoding.rotate.value_or(format.rotates && pool.static_scales.empty());
  return pool;
}

bool needs_exact_copy(const LayerLayout& layer, const std::optional<ExactTokens>& asked) {
  const auto applies = [&](const RowLayout& pool) {
    const FormatInfo& format = info(pool.format);
    return asked ? !plain_format(format.code_type) : format.keeps_exact_tokens;
  };
  return (!asked || asked->first + asked->last > 0) &&
         (applies(layer.keys) || applies(layer.values));
}

Summaries summaries_of(const RowLayout& keys, const SparseOptions& sparse, int64_t block_size) {
  const bool pair = sparse.anchor == Anchor::kQuest;
  // Two anchors take 16 bits each, as reading them is most of a sparse step.
  const Format format =
      pair && keys.format != Format::kFloat32 ? Format::kFloat16 : Format::kFloat32;
  const int count = pair ? 2 : 1, width = static_cast<int>(round_up(keys.dim, 32 / count));
  return {sparse.anchor, static_cast<int>(std::min(sparse.anchor_samples, block_size)),
          count,         width,
          format,        keys.heads * count * info(format).row_bytes(width)};
}

}  // namespace

Layout::Layout(const CacheOptions& options)
    : block_size(options.block_size),
      sink_tokens(options.sink_tokens),
      max_rollback(options.max_rollback),
      model_id(options.model_id),
      sparse(options.sparse) {
  check_size("model_id's length in bytes", std::ssize(model_id), kMaxModelIdBytes, 0);
  check_size("layers", std::ssize(options.layers), kMaxLayers);
  check_size("block_size", block_size, kMaxBlockSize);
  check_size("sink_tokens", sink_tokens, kMaxTokens, 0);
  check_size("max_rollback", max_rollback, kMaxTokens, 0);
  const ExactTokens asked = options.exact_tokens.value_or(ExactTokens{4, 32});
  check_size("exact_tokens[0]", asked.first, kMaxExactTokens, 0);
  check_size("exact_tokens[1]", asked.last, kMaxExactTokens, 0);
  if (sparse) {
    check_size("anchor", static_cast<int>(sparse->anchor), static_cast<int>(Anchor::kDynamic), 0);
    check_size("anchor_samples", sparse->anchor_samples, kMaxAnchorSamples);
    check_rule("Cache", sparse->rule, std::ssize(options.layers));
  }
  sink_blocks = ceil_div(sink_tokens, block_size);
  for (const LayerOptions& layer : options.layers) {
    check_size("kv_heads", layer.kv_heads, kMaxHeads);
    const size_t index = layers.size();
    RowLayout keys =
        resolve(layer.keys, layer.kv_heads, index, {"head_dim", "key_format", "key_scale"});
    RowLayout values =
        resolve(layer.values, layer.kv_heads, index, {"value_dim", "value_format", "value_scale"});
    layers.push_back({std::move(keys), std::move(values)});

    if (layer.window) check_size("window", *layer.window, kMaxTokens);
    const int64_t window = layer.window.value_or(0);
    if (window && (!least_window || window < least_window)) least_window = window;
    auto group = std::find_if(groups.begin(), groups.end(),
                              [window](const LayerGroup& known) { return known.window == window; });
    if (group == groups.end()) group = groups.insert(group, {window, {}, 0});
    group->layers.push_back(static_cast<int>(index));
    LayerLayout& own = layers.back();
    own.group = static_cast<int>(group - groups.begin());
    own.has_exact_copy = needs_exact_copy(own, options.exact_tokens);
    if (own.has_exact_copy) exact = asked;
    exact_layers += own.has_exact_copy;
    if (sparse && !window) own.summaries = summaries_of(own.keys, *sparse, block_size);
    group->block_bytes +=
        (own.slot_bytes() + own.importance_bytes()) * block_size + own.summaries.block_bytes;
  }
  if (sparse && std::ranges::all_of(groups, &LayerGroup::window)) {
    fail("Cache: sparse is given, but it is for layers without a window, and there is none.");
  }
  if (sink_tokens > 0 && !least_window) {
    fail("Cache: sink_tokens is ", sink_tokens, " but no layer has a window. Give window= too.");
  }
}

void check_rule(const char* operation, const SparseRule& rule, int64_t layers) {
  const auto check = [&](auto... range) { check_within(operation, range...); };
  check("retrieval", static_cast<int>(rule.retrieval), 0, static_cast<int>(Retrieval::kQueryHead));
  check("pick_tokens", rule.pick_tokens, 0, kMaxTokens);
  check("init_tokens", rule.init_tokens, 0, kMaxTokens);
  check("local_tokens", rule.local_tokens, 0, kMaxTokens);
  check("layer_step", rule.layer_step, 1, kMaxLayers);
  check("token_step", rule.token_step, 1, kMaxTokens);
  check("layer_offset", rule.layer_offset, 0, std::min(rule.layer_step, layers) - 1);
  if (rule.pick_tokens + rule.init_tokens + rule.local_tokens == 0) {
    fail(operation, ": pick_tokens, init_tokens and local_tokens are all 0. Raise one of them.");
  }
}

double Layout::steady_bytes(int64_t tokens) const {
  double bytes = 0;
  for (const LayerGroup& group : groups) {
    const int64_t first_needed = group.window ? tokens - 1 - max_rollback - group.window : 0;
    const int64_t freed = std::max<int64_t>(first_needed / block_size - sink_blocks, 0);
    bytes += 1.0 * (ceil_div(tokens, block_size) - freed) * group.block_bytes;
  }
  for (const LayerLayout& layer : layers) {
    bytes += std::min(tokens, exact.first + exact.last + 1) * layer.exact_bytes();
  }
  return bytes;
}

}  // namespace kvx
