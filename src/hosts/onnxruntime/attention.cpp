// ONNX's Attention, of opsets 23 and 24.
#include <algorithm>
#include <vector>

#include "hosts/onnxruntime/attend.h"
#include "hosts/onnxruntime/copy.h"
#include "hosts/onnxruntime/kernel.h"
#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort {
namespace {

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const Node& node)
      : rule_{.causal = node.integer("is_causal").value_or(0) != 0,
              .scale = node.real("scale"),
              .softcap = node.softcap()},
        query_heads_(node.heads("q_num_heads")),
        kv_heads_(node.heads("kv_num_heads")),
        has_present_key_(node.has_output(kPresentKey)),
        has_present_value_(node.has_output(kPresentValue)) {
    refuse_unserved(node);
    if (node.has_input(kPastKey) != node.has_input(kPastValue)) {
      fail("only one of past_key and past_value is given. Give both or neither.");
    }
    if (node.has_input(kPastKey) && node.has_input(kLengths)) {
      fail("both past_key and nonpad_kv_seqlen are given. Give one of them.");
    }
  }

  void compute(const Call& call) const override {
    const Tensor given_q = call.input(kQ);
    Operands operands = read_rows(call, given_q);
    const auto [batch, queries, heads] = leading_sizes(operands.q);
    const int64_t new_tokens = operands.k.shape[kTokens];

    const std::optional<Tensor> past_key = read_past(call, kPastKey, "past_key", operands.k, kAny);
    const int64_t past_tokens = past_key ? past_key->shape[kTokens] : 0;
    const std::optional<Tensor> past_value =
        read_past(call, kPastValue, "past_value", operands.v, past_tokens);
    const int64_t tokens = past_tokens + new_tokens;

    std::vector<Extent> extents(operands.q.size() == 0 ? 0 : batch, {queries, tokens, past_tokens});
    if (const auto lengths = call.optional_input(kLengths)) apply_lengths(*lengths, batch, extents);
    if (const auto mask = call.optional_input(kMask)) {
      operands.mask = read_mask(*mask, operands.q, tokens);
      // The tokens that a short mask lacks are hidden.
      const int64_t columns = operands.mask->shape[3];
      for (Extent& extent : extents) extent.tokens = std::min(extent.tokens, columns);
    }

    const int64_t value_dim = operands.v.shape[kDim];
    if (given_q.ndim == 3) {
      operands.out = split_heads("Y", call.output(kY, {batch, queries, heads * value_dim}), heads);
    } else {
      operands.out = from_head_major(call.output(kY, {batch, heads, queries, value_dim}));
    }
    operands.k = join(call, "past_key", past_key, operands.k, has_present_key_, kPresentKey);
    operands.v =
        join(call, "past_value", past_value, operands.v, has_present_value_, kPresentValue);
    attend(call, operands, rule_, extents);
  }

 private:
  enum Input { kQ, kK, kV, kMask, kPastKey, kPastValue, kLengths };
  enum Output { kY, kPresentKey, kPresentValue, kScores };

  static void refuse_unserved(const Node& node) {
    node.float_input_type(kQ, "Q");
    node.float_input_type(kV, "V");
    if (node.has_input(kMask) && node.input_type(kMask) != kBool) {
      node.float_input_type(kMask, "attn_mask");
    }
    if (node.has_output(kScores)) refuse("the output qk_matmul_output");
    // The softmax is in float32, which is at least as exact as any other type that may be asked
    // for.
    if (node.integer("softmax_precision") == static_cast<int>(abi::ElementType::kFloat64)) {
      refuse("softmax_precision=DOUBLE");
    }
  }

  static std::array<int64_t, 3> leading_sizes(const Tensor& rows) {
    return {rows.shape[kBatch], rows.shape[kTokens], rows.shape[kHeads]};
  }

  // Views Q, K and V as rows, and checks that they fit each other.
  Operands read_rows(const Call& call, const Tensor& given_q) const {
    const bool is_flat = given_q.ndim == 3;
    if (is_flat && (query_heads_ == 0 || kv_heads_ == 0)) {
      fail("Q has three axes, so set the attributes q_num_heads and kv_num_heads.");
    }
    const auto as_rows = [&](const char* name, const Tensor& tensor, int64_t heads) {
      if (is_flat) return split_heads(name, tensor, heads);
      check_shape(name, tensor, {kAny, heads == 0 ? kAny : heads, kAny, kAny},
                  "(batch, heads, tokens, head size)");
      if (tensor.shape[1] == 0 || tensor.shape[3] == 0) {
        fail(name, " has shape ", shape_text(tensor), " but needs a head, of size 1 or more.");
      }
      return from_head_major(tensor);
    };
    const Tensor q = as_rows("Q", given_q, query_heads_);
    const Tensor k = as_rows("K", call.input(kK), kv_heads_);
    const Tensor v = as_rows("V", call.input(kV), kv_heads_);
    const auto [batch, tokens, kv_heads] = leading_sizes(k);
    const char* axes = "(batch, tokens, heads, head size)";
    check_shape("K, split into heads,", k, {q.shape[kBatch], kAny, kAny, q.shape[kDim]}, axes);
    check_shape("V, split into heads,", v, {batch, tokens, kv_heads, kAny}, axes);
    if (q.shape[kHeads] % kv_heads != 0) {
      fail("Q has ", q.shape[kHeads], " heads but must have a multiple of K's ", kv_heads, ".");
    }
    return {.q = q, .k = k, .v = v};
  }

  static std::optional<Tensor> read_past(const Call& call, Input input, const char* name,
                                         const Tensor& added, int64_t tokens) {
    const std::optional<Tensor> past = call.optional_input(input);
    if (!past) return {};
    check_shape(name, *past, {added.shape[kBatch], added.shape[kHeads], tokens, added.shape[kDim]},
                "(batch, KV heads, tokens, head size)");
    return from_head_major(*past);
  }

  // With nonpad_kv_seqlen, the queries are the last of each sequence's valid tokens.
  static void apply_lengths(const Tensor& lengths, int64_t batch, std::span<Extent> extents) {
    check_shape("nonpad_kv_seqlen", lengths, {batch}, "(batch)");
    for (size_t sequence = 0; sequence < extents.size(); ++sequence) {
      Extent& extent = extents[sequence];
      const int64_t length = static_cast<const int64_t*>(lengths.data)[sequence];
      if (length < 0 || length > extent.tokens) {
        fail("nonpad_kv_seqlen[", sequence, "] is ", length, " but must be from 0 to K's ",
             extent.tokens, " tokens.");
      }
      extent.tokens = length;
      extent.offset = length - extent.queries;
    }
  }

  // Gives the mask four axes.
  static Tensor read_mask(const Tensor& given, const Tensor& q, int64_t tokens) {
    const auto size = [&](int axis) {
      const int given_axis = axis - (4 - given.ndim);
      return given_axis < 0 ? 1 : given.shape[given_axis];
    };
    const auto fits = [&](int axis, int64_t full) { return size(axis) == 1 || size(axis) == full; };
    const auto [batch, queries, heads] = leading_sizes(q);
    if (given.ndim > 4 || !fits(0, batch) || !fits(1, heads) || !fits(2, queries) ||
        size(3) > tokens) {
      fail("attn_mask has shape ", shape_text(given), " but must broadcast to (batch, heads,",
           " queries, tokens) = (", batch, ", ", heads, ", ", queries, ", ", tokens, ").");
    }
    if (size(3) == 1 && tokens > 1) {
      fail("attn_mask has shape ", shape_text(given), ", whose last axis could be either broadcast",
           " or padded. Give it a column for each of the ", tokens, " tokens.");
    }
    return {given.data, given.dtype, {size(0), size(1), size(2), size(3)}};
  }

  // Returns the past rows followed by the added ones, and makes them an output if `is_output`.
  static Tensor join(const Call& call, const char* past_name, const std::optional<Tensor>& past,
                     const Tensor& added, bool is_output, Output output) {
    const int64_t past_tokens = past ? past->shape[kTokens] : 0;
    if (past_tokens == 0 && !is_output) return added;
    const auto [batch, tokens, heads] = leading_sizes(added);
    const auto shape = {batch, heads, past_tokens + tokens, added.shape[kDim]};
    const Tensor joined =
        from_head_major(is_output ? call.output(output, shape) : allocate(added.dtype, shape));
    if (joined.size() == 0) return joined;
    if (past) check_sharing(past_name, *past, joined);
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      if (past) {
        copy_rows(call, tokens_of(joined, sequence, 0, past_tokens),
                  tokens_of(*past, sequence, 0, past_tokens));
      }
      copy_rows(call, tokens_of(joined, sequence, past_tokens, tokens),
                tokens_of(added, sequence, 0, tokens));
    }
    return joined;
  }

  ScoreRule rule_;
  // These are 0 if the node leaves them to the inputs' shapes.
  int64_t query_heads_;
  int64_t kv_heads_;
  bool has_present_key_;
  bool has_present_value_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention(const Node& node) {
  return std::make_unique<AttentionKernel>(node);
}

}  // namespace kvx::ort
