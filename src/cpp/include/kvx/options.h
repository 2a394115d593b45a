// The options of a cache, and of attention.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvx/defaults.h"
#include "kvx/tensor.h"

namespace kvx {

enum class Format : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kFp8,
  kQ8_0,
  kQ4_0,
  kInt4,
  kKv4
};

KVX_API std::string_view format_name(Format format);
// Ignores case, and knows the usual short names, such as "bf16".
KVX_API Format parse_format(std::string_view name);

// How closely attention computes on the stored values. With kFast, the error of its arithmetic
// stays below the format's own.
enum class Precision : uint8_t { kExact, kFast };

KVX_API std::string_view precision_name(Precision precision);
// Ignores case.
KVX_API Precision parse_precision(std::string_view name);

// How one layer stores its keys, or its values.
struct Encoding {
  int64_t dim = 0;
  Format format = parse_format(KVX_DEFAULT_FORMAT_);
  // int8 and fp8 take one scale, or one for each head. Without any, int8 scales each token itself.
  std::vector<float> static_scales = {};
  // Whether rows are stored Hadamard-rotated. By default, those of int4 and kv4 are, and those of
  // int8 that has no static scales.
  std::optional<bool> rotate = {};
};

// How a model turns its queries and keys by their positions.
struct Rope {
  // In radians a position, for each pair of channels. The channels after the pairs are not turned.
  std::vector<double> frequencies = {};
  // Whether a pair is two neighbours. If not, it is channel i and channel i + frequencies.size().
  bool interleaved = false;

  friend bool operator==(const Rope&, const Rope&) = default;
};

struct LayerOptions {
  int64_t kv_heads = 0;
  Encoding keys;
  Encoding values;
  // A query sees only this many tokens, itself included, and the sinks. Older blocks are freed.
  std::optional<int64_t> window = {};
  // With the layer's RoPE, the sinks stand just before the window, however long the sequence is.
  // If any layer has this, the windows of those without it show no sinks.
  std::optional<Rope> shift = {};
};

// The tokens that each query sees unquantized: the sequence's first, and its own latest.
struct ExactTokens {
  int64_t first = 0;
  int64_t last = 0;
};

// What stands for a block's keys when a sparse step scores the block.
enum class Anchor : uint8_t {
  kQuest,    // their maximum and minimum in each channel
  kMean,     // their mean
  kMax,      // their maximum in each channel
  kFixed,    // the mean of some keys that are evenly spaced
  kDynamic,  // the mean of the most important keys
  kSketch,   // each key in 2 bits a channel, from which a step picks single tokens. CPU only
};
// Which heads share a choice of blocks.
enum class Retrieval : uint8_t { kLayer, kKvHead, kQueryHead };

// Which blocks a single query sees. The budgets round up to whole blocks, except that with kSketch,
// pick_tokens is how many tokens a KV head picks at least.
struct SparseRule {
  Retrieval retrieval = Retrieval{KVX_DEFAULT_RETRIEVAL_};
  // These are the budgets for the blocks that score best, the first blocks and the last full ones.
  // The unfinished block is always seen.
  int64_t pick_tokens = KVX_DEFAULT_PICK_TOKENS_;
  int64_t init_tokens = KVX_DEFAULT_INIT_TOKENS_;
  int64_t local_tokens = KVX_DEFAULT_LOCAL_TOKENS_;
  // Layers where layer % layer_step == layer_offset choose on every token_step-th token.
  int64_t layer_step = KVX_DEFAULT_LAYER_STEP_;
  int64_t token_step = KVX_DEFAULT_TOKEN_STEP_;
  int64_t layer_offset = 0;
  // With kSketch, a step picks the tokens whose estimated weight is over threshold / length.
  double threshold = KVX_DEFAULT_THRESHOLD_;

  friend bool operator==(const SparseRule&, const SparseRule&) = default;
};

struct SparseOptions {
  Anchor anchor = Anchor{KVX_DEFAULT_ANCHOR_};
  int64_t anchor_samples = KVX_DEFAULT_ANCHOR_SAMPLES_;  // the keys in a fixed or dynamic anchor
  SparseRule rule = {};

  // Returns the defaults for kSketch, whose budgets are smaller.
  static SparseOptions sketch() {
    SparseOptions options;
    options.anchor = Anchor::kSketch;
    options.rule.pick_tokens = KVX_DEFAULT_SKETCH_PICK_TOKENS_;
    options.rule.init_tokens = KVX_DEFAULT_SKETCH_INIT_TOKENS_;
    options.rule.local_tokens = KVX_DEFAULT_SKETCH_LOCAL_TOKENS_;
    return options;
  }
};

struct CacheOptions {
  std::vector<LayerOptions> layers;
  // In tokens. kv4 is smallest at a multiple of 32, and sketches at one of 64.
  int64_t block_size = KVX_DEFAULT_BLOCK_SIZE_;
  std::string device = KVX_DEFAULT_DEVICE_;
  std::optional<int64_t> memory_limit = {};  // in bytes
  // A window never hides this many first tokens.
  int64_t sink_tokens = 0;
  // A sequence with a window can always take back this many tokens.
  int64_t max_rollback = KVX_DEFAULT_MAX_ROLLBACK_;
  // Past memory_limit (by default, half of the device's memory), layers move to files here.
  std::optional<std::string> spill_dir = {};
  // This UTF-8 text says whose keys and values these are. Snapshots and prefixes must agree on it.
  std::string model_id = {};
  // By default, only the layers with int4 or kv4 have exact tokens, as many as kvx/defaults.h says.
  std::optional<ExactTokens> exact_tokens = {};
  // This makes the layers without a window sparse.
  std::optional<SparseOptions> sparse = {};
  // On CUDA, layers can spill to the host's memory instead of spill_dir.
  bool spill_to_host = false;
  // On Metal, the cache retains this id<MTLCommandQueue> of the host's, and commits its work to it.
  void* metal_queue = nullptr;
  // By default, it is kFast in the layers with kv4 or sketches, and kExact in the others.
  std::optional<Precision> precision = {};
};

// The pointers are optional, and are only used during the call.
struct AttendOptions {
  // These tokens are appended first.
  const Tensor* k = nullptr;
  const Tensor* v = nullptr;
  // Whether a query sees only itself and the tokens before it.
  bool causal = true;
  // This multiplies the scores. By default it is 1 / sqrt(head size).
  std::optional<double> scale = {};
  // The mask is bool (true = visible) or is added to the scores. It ends at the last token.
  const Tensor* mask = nullptr;
  // These place the newest tokens, if those are a draft tree. They are int32 or int64, on the host.
  const Tensor* positions = nullptr;
  // Scores become softcap * tanh(score / softcap), before the mask.
  std::optional<double> softcap = {};
  // Each of these [query heads] joins its head's softmax as a score with no value.
  const Tensor* sink_logits = nullptr;
  // Whether the result also has the log-sum-exp of the scores.
  bool return_lse = false;
  // The output is written here, instead of to a new tensor.
  const Tensor* out = nullptr;
  // Any one of `dense`, `sparse` and `blocks` replaces the cache's sparse rule for this call.
  bool dense = false;
  std::optional<SparseRule> sparse = {};
  // One query of one sequence sees only these blocks, counted within the sequence. They are int32
  // or int64, on the host: [blocks], [KV heads, blocks] or [query heads, blocks].
  const Tensor* blocks = nullptr;
  // Adds each token's weights, over the queries and its KV head's query heads, to its importance.
  bool importance = false;
  // The float32 log-sum-exp is written here, even without `return_lse`.
  const Tensor* lse = nullptr;
  // ALiBi's greatest bias, which is 8 in most models. A score loses its head's slope times the
  // distance to the token. With n heads, a power of 2, head h has the slope 2^(-alibi (h + 1) / n).
  std::optional<double> alibi = {};
};

// How many of a packed batch's tokens belong to each sequence.
using Counts = std::optional<std::span<const int64_t>>;

}  // namespace kvx
