#include "hosts/onnxruntime/gqa_settings.h"

#include <utility>

namespace kvx::ort::gqa {
namespace {

// Before this release, local_window_size did not count the query's own token.
constexpr int kReleaseOfInclusiveWindows = 24;

void refuse_quantized_cache(const Node& node) {
  for (const char* attribute : {"k_quant_type", "v_quant_type"}) {
    const std::string value = node.string(attribute).value_or("NONE");
    if (value != "NONE") refuse(attribute, "=", value);
  }
  const int64_t bits = node.integer("kv_cache_bit_width").value_or(0);
  if (bits != 0) refuse("kv_cache_bit_width=", bits);

  const DType type = node.float_input_type(kQuery, "query");
  if (node.has_input(kPastKey) && node.input_type(kPastKey) != type) {
    refuse("past_key of type ", node.input_type(kPastKey).name(), " with a ", type.name(),
           " query");
  }
  if (node.has_output(kPresentKey) && node.output_type(kPresentKey) != type) {
    refuse("present_key of type ", node.output_type(kPresentKey).name(), " with a ", type.name(),
           " query");
  }
}

void refuse_unserved_arguments(const Node& node) {
  constexpr std::pair<Input, const char*> kUnserved[] = {{kKeyScale, "k_scale"},
                                                         {kValueScale, "v_scale"},
                                                         {kQueryNorm, "q_norm_weight"},
                                                         {kKeyNorm, "k_norm_weight"}};
  for (const auto& [input, name] : kUnserved) {
    if (node.has_input(input)) refuse("the input ", name);
  }
  const int64_t scores = node.integer("qk_output").value_or(0);
  if (scores != 0) refuse("qk_output=", scores);
  if (node.has_output(kScores)) refuse("the output output_qk");

  // A later release may have more arguments.
  for (size_t index = kInputCount; index < node.input_count(); ++index) {
    if (node.has_input(index)) refuse("input ", index);
  }
  for (size_t index = kOutputCount; index < node.output_count(); ++index) {
    if (node.has_output(index)) refuse("output ", index);
  }
}

void check_pair(bool has_first, bool has_second, const char* names) {
  if (has_first != has_second) fail("only one of ", names, " is given. Give both or neither.");
}

bool read_flag(const Node& node, const char* attribute, bool by_default) {
  const int64_t value = node.integer(attribute).value_or(by_default);
  if (value != 0 && value != 1) fail(attribute, " is ", value, " but must be 0 or 1.");
  return value == 1;
}

ScoreRule read_rule(const Node& node) {
  ScoreRule rule{.causal = read_flag(node, "causal", true), .softcap = node.softcap()};
  const float scale = node.real("scale").value_or(0);
  if (scale != 0) rule.scale = scale;
  const int64_t window = node.integer("local_window_size").value_or(-1);
  if (window < 0) return rule;
  if (window == 0 || window > INT32_MAX) refuse("local_window_size=", window);
  if (!rule.causal) fail("local_window_size is ", window, " but must be -1, as causal is 0.");
  rule.window = node.release() < kReleaseOfInclusiveWindows ? window + 1 : window;
  return rule;
}

}  // namespace

Settings::Settings(const Node& node)
    : query_heads(node.heads("num_heads")),
      kv_heads(node.heads("kv_num_heads")),
      rule(read_rule(node)),
      rotates(read_flag(node, "do_rotary", false)),
      interleaved(read_flag(node, "rotary_interleaved", false)),
      // This attribute's default is -1.
      smooth_softmax(node.integer("smooth_softmax") == 1),
      evicts(read_flag(node, "sliding_window_cache", false)),
      has_present(node.has_output(kPresentKey)) {
  refuse_quantized_cache(node);
  refuse_unserved_arguments(node);
  if (query_heads == 0 || kv_heads == 0 || query_heads % kv_heads != 0) {
    fail("num_heads is ", query_heads, " but must be a multiple of kv_num_heads, ", kv_heads, ".");
  }
  check_pair(node.has_input(kKey), node.has_input(kValue), "key and value");
  check_pair(node.has_input(kPastKey), node.has_input(kPastValue), "past_key and past_value");
  check_pair(has_present, node.has_output(kPresentValue), "present_key and present_value");
  if (rotates && !(node.has_input(kCosCache) && node.has_input(kSinCache))) {
    fail("do_rotary is 1, so give cos_cache and sin_cache.");
  }
  if (evicts && !(rule.window && node.has_input(kPastKey) && has_present)) {
    fail("sliding_window_cache is 1, so give local_window_size, a past and a present.");
  }
  if (node.has_input(kQuerySeqlens) && !rule.causal) {
    fail("query_seqlens is given, so causal must be 1.");
  }
}

}  // namespace kvx::ort::gqa
