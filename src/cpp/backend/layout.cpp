#include "backend/layout.h"

#include <algorithm>
#include <cmath>

#include "backend/limits.h"
#include "base/message.h"

namespace kvx {
namespace {

// What messages call the options of keys, or of values.
struct OptionNames {
  const char* dim;
  const char* format;
  const char* scale;
};

constexpr OptionNames kKeyNames{.dim = "head_dim", .format = "key_format", .scale = "key_scale"};
constexpr OptionNames kValueNames{
    .dim = "value_dim", .format = "value_format", .scale = "value_scale"};
constexpr ExactTokens kDefaultExactTokens{KVX_DEFAULT_EXACT_FIRST_, KVX_DEFAULT_EXACT_LAST_};

std::vector<float> scales_per_head(const Encoding& encoding, int64_t heads, size_t layer,
                                   const OptionNames& names) {
  const FormatInfo& format = info(encoding.format);
  std::vector<float> scales = encoding.static_scales;
  if (scales.empty()) {
    if (format.scaling == Scaling::kOne) scales.assign(heads, 1.0f);
    return scales;
  }
  if (format.scaling == Scaling::kNone) {
    fail("Cache: ", names.scale, " is given, but layer ", layer, "'s ", names.format, " is ",
         format.name, ", which takes no static scale. Use int8 or fp8, or give no scale there.");
  }
  if (scales.size() != 1 && std::ssize(scales) != heads) {
    fail("Cache: ", names.scale, " has ", scales.size(), " numbers for layer ", layer,
         ". Give one number, or one for each of its ", heads, " heads.");
  }
  for (float scale : scales) {
    if (!(scale >= kLeastScale && scale <= kMostScale)) {
      fail("Cache: ", names.scale, " is ", scale, " in layer ", layer,
           " but must be a positive number from 1e-30 to 1e30.");
    }
  }
  const float first_scale = scales[0];
  scales.resize(heads, first_scale);
  return scales;
}

RowLayout row_layout(const Encoding& encoding, int64_t heads, size_t layer,
                     const OptionNames& names) {
  check_within("Cache", names.dim, encoding.dim, 1, kMaxDim);
  const std::string_view name = format_name(encoding.format);
  const FormatInfo& format = info(encoding.format);
  if (!format.takes_size(encoding.dim)) {
    fail("Cache: ", name, " needs a multiple of ", kGroupValues, " values in a head, but layer ",
         layer, "'s ", names.dim, " is ", encoding.dim, ". Use int8 or int4, which take any size.");
  }
  RowLayout rows{.format = encoding.format,
                 .heads = static_cast<int>(heads),
                 .dim = static_cast<int>(encoding.dim),
                 .rotated = false,
                 .static_scales = scales_per_head(encoding, heads, layer, names)};
  rows.rotated = encoding.rotate.value_or(format.rotates && rows.static_scales.empty());
  return rows;
}

// Exact tokens that the user asks for apply to every format that quantizes.
bool needs_exact_copy(const RowLayout& rows, const std::optional<ExactTokens>& asked) {
  const FormatInfo& format = info(rows.format);
  if (!asked) return format.keeps_exact_tokens;
  const bool quantizes = !plain_format(format.code_type);
  return quantizes && asked->first + asked->last > 0;
}

Summaries summaries_of(const LayerLayout& layer, const SparseOptions& sparse, int64_t block_size) {
  const RowLayout& keys = layer.keys;
  if (sparse.anchor == Anchor::kSketch) {
    const SketchLayout sketches(block_size, keys.dim, layer.values.dim);
    return {.kind = sparse.anchor,
            .count = 1,
            .block_bytes = keys.heads * sketches.head_bytes(),
            .sketches = sketches};
  }
  const int count = sparse.anchor == Anchor::kQuest ? 2 : 1;
  const int width = static_cast<int>(round_up(keys.dim, 32 / count));
  // Two anchors take 16 bits each, as reading them is most of a sparse step.
  const bool is_narrow = count == 2 && keys.format != Format::kFloat32;
  const Format format = is_narrow ? Format::kFloat16 : Format::kFloat32;
  return {.kind = sparse.anchor,
          .samples = static_cast<int>(std::min(sparse.anchor_samples, block_size)),
          .count = count,
          .width = width,
          .format = format,
          .block_bytes = keys.heads * count * info(format).row_bytes(width)};
}

// Gives the layer's centred keys and values their cohorts, and their places in its frame.
void set_cohorts(LayerLayout& layer, int64_t block_size) {
  for (RowLayout* rows : {&layer.keys, &layer.values}) {
    if (!info(rows->format).is_centred()) continue;
    if (block_size % kLeastCohortTokens != 0) {
      fail("Cache: block_size is ", block_size, ", but ", info(rows->format).name,
           " needs a multiple of ", kLeastCohortTokens, ", and is smallest at one of ",
           kMostCohortTokens, ". Use ", kMostCohortTokens, ".");
    }
    rows->cohorts = {
        .tokens = block_size % kMostCohortTokens == 0 ? kMostCohortTokens : kLeastCohortTokens,
        .heads = rows->heads,
        .dim = rows->dim,
        .of_values = rows == &layer.values,
        .frame_start = layer.keys.cohorts.frame_end()};
  }
}

void check_unused_by_sketch(const char* operation, const char* name, int64_t value, int64_t usual) {
  if (value == usual) return;
  fail(operation, ": ", name, " is ", value,
       ", but the anchor 'sketch' has no use for it. Leave it out.");
}

void check_sketch_rule(const char* operation, const SparseRule& rule) {
  if (!(rule.threshold >= 0 && rule.threshold <= kMaxThreshold)) {
    fail(operation, ": threshold is ", rule.threshold, " but must be from 0 to ", kMaxThreshold,
         ". The default is ", KVX_DEFAULT_THRESHOLD_, ".");
  }
  if (rule.retrieval != Retrieval::kKvHead) {
    fail(operation, ": retrieval must be 'kv_head' with the anchor 'sketch'. Leave it out.");
  }
  check_unused_by_sketch(operation, "layer_step", rule.layer_step, KVX_DEFAULT_LAYER_STEP_);
  check_unused_by_sketch(operation, "token_step", rule.token_step, KVX_DEFAULT_TOKEN_STEP_);
}

// Checks the options that belong to no one layer.
void check_cache_options(const CacheOptions& options) {
  const int64_t layers = std::ssize(options.layers);
  const int64_t id_bytes = std::ssize(options.model_id);
  check_within("Cache", "model_id's length in bytes", id_bytes, 0, kMaxModelIdBytes);
  check_within("Cache", "layers", layers, 1, kMaxLayers);
  check_within("Cache", "block_size", options.block_size, 1, kMaxBlockSize);
  check_within("Cache", "sink_tokens", options.sink_tokens, 0, kMaxTokens);
  check_within("Cache", "max_rollback", options.max_rollback, 0, kMaxTokens);
  if (options.precision) precision_name(*options.precision);  // It refuses any other value.
  if (options.exact_tokens) {
    check_within("Cache", "exact_tokens[0]", options.exact_tokens->first, 0, kMaxExactTokens);
    check_within("Cache", "exact_tokens[1]", options.exact_tokens->last, 0, kMaxExactTokens);
  }
  if (options.sparse) {
    const SparseOptions& sparse = *options.sparse;
    constexpr int kLastAnchor = static_cast<int>(Anchor::kSketch);
    check_within("Cache", "anchor", static_cast<int>(sparse.anchor), 0, kLastAnchor);
    check_within("Cache", "anchor_samples", sparse.anchor_samples, 1, kMaxAnchorSamples);
    if (sparse.anchor == Anchor::kSketch) {
      check_unused_by_sketch("Cache", "anchor_samples", sparse.anchor_samples,
                             KVX_DEFAULT_ANCHOR_SAMPLES_);
    }
    check_rule("Cache", sparse.anchor, sparse.rule, layers);
  }
}

void check_shift(const LayerOptions& given, size_t layer, int64_t sink_tokens) {
  if (!given.window || sink_tokens == 0) {
    fail("Cache: shift is given, but layer ", layer,
         " has no window with sinks. Give window= and sink_tokens= too.");
  }
  const std::vector<double>& frequencies = given.shift->frequencies;
  if (2 * std::ssize(frequencies) > given.keys.dim) {
    fail("Cache: shift has ", frequencies.size(), " frequencies, but layer ", layer,
         "'s head_dim is ", given.keys.dim, ". Give one for each pair of turned channels.");
  }
  for (const double frequency : frequencies) {
    if (std::abs(frequency) <= kMaxFrequency) continue;
    fail("Cache: shift has the frequency ", frequency, ", but each must be from -", kMaxFrequency,
         " to ", kMaxFrequency, ". Give radians a position, as in a model's inv_freq.");
  }
}

int find_or_add_rope(std::vector<Rope>& ropes, const Rope& rope) {
  const auto index = std::ranges::find(ropes, rope) - ropes.begin();
  if (index == std::ssize(ropes)) ropes.push_back(rope);
  return static_cast<int>(index);
}

// Checks one layer's options, and returns all of its layout but its indices into lists.
LayerLayout layer_layout(const CacheOptions& options, size_t index) {
  const LayerOptions& given = options.layers[index];
  check_within("Cache", "kv_heads", given.kv_heads, 1, kMaxHeads);
  LayerLayout layer;
  layer.keys = row_layout(given.keys, given.kv_heads, index, kKeyNames);
  layer.values = row_layout(given.values, given.kv_heads, index, kValueNames);
  set_cohorts(layer, options.block_size);
  if (given.window) check_within("Cache", "window", *given.window, 1, kMaxTokens);
  if (given.shift) check_shift(given, index, options.sink_tokens);
  layer.has_exact_copy = needs_exact_copy(layer.keys, options.exact_tokens) ||
                         needs_exact_copy(layer.values, options.exact_tokens);
  if (options.sparse && !given.window) {
    layer.summaries = summaries_of(layer, *options.sparse, options.block_size);
  }
  const bool is_fast = layer.is_centred() || layer.summaries.are_sketches();
  layer.precision = options.precision.value_or(is_fast ? Precision::kFast : Precision::kExact);
  return layer;
}

// Returns the index of the layer group with that window, which is added if there is none.
int find_or_add_group(std::vector<LayerGroup>& layer_groups, int64_t window) {
  const auto found = std::ranges::find(layer_groups, window, &LayerGroup::window);
  const int index = static_cast<int>(found - layer_groups.begin());
  if (found == layer_groups.end())
    layer_groups.push_back({.window = window, .layers = {}, .block_bytes = 0});
  return index;
}

}  // namespace

Layout::Layout(const CacheOptions& options)
    : block_size(options.block_size),
      sink_tokens(options.sink_tokens),
      max_rollback(options.max_rollback),
      model_id(options.model_id),
      sparse(options.sparse) {
  check_cache_options(options);
  sink_blocks = ceil_div(sink_tokens, block_size);
  for (size_t index = 0; index < options.layers.size(); ++index) {
    LayerLayout layer = layer_layout(options, index);
    const int64_t window = options.layers[index].window.value_or(0);
    if (window && (!least_window || window < least_window)) least_window = window;
    if (layer.has_exact_copy) ++exact_layers;
    if (const auto& rope = options.layers[index].shift)
      layer.shift = find_or_add_rope(ropes, *rope);
    cohort_tokens =
        std::max<int64_t>({cohort_tokens, layer.keys.cohorts.tokens, layer.values.cohorts.tokens});
    zero_frame.resize(std::max<int64_t>(std::ssize(zero_frame), layer.frame_bytes()));

    layer.layer_group = find_or_add_group(layer_groups, window);
    LayerGroup& layer_group = layer_groups[layer.layer_group];
    layer_group.layers.push_back(static_cast<int>(index));
    layer_group.block_bytes += layer.block_bytes(block_size);
    layers.push_back(std::move(layer));
  }
  if (exact_layers > 0) exact = options.exact_tokens.value_or(kDefaultExactTokens);

  if (sparse && std::ranges::all_of(layer_groups, &LayerGroup::window)) {
    fail("Cache: sparse is given, but it is for layers without a window, and there is none.");
  }
  if (sink_tokens > 0 && !least_window) {
    fail("Cache: sink_tokens is ", sink_tokens, " but no layer has a window. Give window= too.");
  }
}

void check_rule(const char* operation, Anchor anchor, const SparseRule& rule, int64_t layers) {
  constexpr int kLastRetrieval = static_cast<int>(Retrieval::kQueryHead);
  check_within(operation, "retrieval", static_cast<int>(rule.retrieval), 0, kLastRetrieval);
  check_within(operation, "pick_tokens", rule.pick_tokens, 0, kMaxTokens);
  check_within(operation, "init_tokens", rule.init_tokens, 0, kMaxTokens);
  check_within(operation, "local_tokens", rule.local_tokens, 0, kMaxTokens);
  check_within(operation, "layer_step", rule.layer_step, 1, kMaxLayers);
  check_within(operation, "token_step", rule.token_step, 1, kMaxTokens);
  const int64_t last_offset = std::min(rule.layer_step, layers) - 1;
  check_within(operation, "layer_offset", rule.layer_offset, 0, last_offset);
  if (anchor == Anchor::kSketch) return check_sketch_rule(operation, rule);
  if (rule.threshold != KVX_DEFAULT_THRESHOLD_) {
    fail(operation, ": threshold is ", rule.threshold,
         ", but only the anchor 'sketch' has one. Use that anchor, or set pick_tokens instead.");
  }
  if (rule.pick_tokens + rule.init_tokens + rule.local_tokens == 0) {
    fail(operation, ": pick_tokens, init_tokens and local_tokens are all 0. Raise one of them.");
  }
}

double Layout::steady_bytes(int64_t tokens) const {
  double bytes = 0;
  for (const LayerGroup& layer_group : layer_groups) {
    const int64_t first_needed =
        layer_group.window ? tokens - 1 - max_rollback - layer_group.window : 0;
    const int64_t freed_blocks = std::max<int64_t>(first_needed / block_size - sink_blocks, 0);
    const int64_t held_blocks = ceil_div(tokens, block_size) - freed_blocks;
    bytes += static_cast<double>(held_blocks) * layer_group.block_bytes;
  }
  const int64_t exact_tokens = std::min(tokens, exact.first + exact.last + 1);
  for (const LayerLayout& layer : layers) bytes += exact_tokens * layer.exact_bytes();
  return bytes;
}

}  // namespace kvx
