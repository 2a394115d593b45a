#include "hosts/onnxruntime/gqa_step.h"

#include <algorithm>

#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort::gqa {
namespace {

// Models give these lengths various shapes, such as (batch) and (batch, 1).
std::span<const int32_t> read_counts(const char* name, const Tensor& tensor, int64_t count) {
  if (tensor.size() != count) {
    fail(name, " has shape ", shape_text(tensor), " but must be (", count, ").");
  }
  return {static_cast<const int32_t*>(tensor.data), static_cast<size_t>(count)};
}

}  // namespace

Step::Step(const Call& call, const Settings& settings) {
  read_new_rows(call, settings);
  read_past(call, settings);
  read_lengths(call, settings);
  read_bias(call);
  read_sink_logits(call, settings);
  if (!settings.rotates) return;
  rotary.emplace(call.input(kCosCache), call.input(kSinCache), settings.interleaved, q.shape[kDim]);
  read_positions(call);
}

std::span<const int64_t> Step::positions_of(int64_t sequence) const {
  return std::span(positions_).subspan(sequence * q.shape[kTokens], sequences[sequence].queries);
}

void Step::read_new_rows(const Call& call, const Settings& settings) {
  const int64_t heads = settings.query_heads;
  const int64_t kv_heads = settings.kv_heads;
  const std::optional<Tensor> key = call.optional_input(kKey);
  if (!key) {
    const Tensor packed = split_heads("query", call.input(kQuery), heads + 2 * kv_heads);
    q = narrow(packed, kHeads, 0, heads);
    k = narrow(packed, kHeads, heads, kv_heads);
    v = narrow(packed, kHeads, heads + kv_heads, kv_heads);
    return;
  }
  q = split_heads("query", call.input(kQuery), heads);
  const Tensor value = call.input(kValue);
  const bool adds_nothing = key->ndim == 3 && key->shape[1] == 0;
  const auto shape = {q.shape[kBatch], adds_nothing ? 0 : q.shape[kTokens],
                      kv_heads * q.shape[kDim]};
  check_shape("key", *key, shape, "(batch, tokens, KV heads * head size)");
  check_shape("value", value, shape, "(batch, tokens, KV heads * head size)");
  k = split_heads("key", *key, kv_heads);
  v = split_heads("value", value, kv_heads);
}

void Step::read_past(const Call& call, const Settings& settings) {
  const std::optional<Tensor> key = call.optional_input(kPastKey);
  if (!key) return;
  const Tensor value = call.input(kPastValue);
  const int64_t batch = q.shape[kBatch];
  const char* axes = "(batch, KV heads, capacity, head size)";
  check_shape("past_key", *key, {batch, settings.kv_heads, kAny, q.shape[kDim]}, axes);
  past_capacity_ = key->shape[2];
  check_shape("past_value", value, {batch, settings.kv_heads, past_capacity_, q.shape[kDim]}, axes);
  past_key = from_head_major(*key);
  past_value = from_head_major(value);
  if (settings.evicts && past_capacity_ < *settings.rule.window) {
    fail("past_key has room for ", past_capacity_, " tokens but must hold local_window_size, ",
         *settings.rule.window, ".");
  }
}

void Step::read_lengths(const Call& call, const Settings& settings) {
  const int64_t batch = q.shape[kBatch];
  const int64_t queries = q.shape[kTokens];
  const int64_t total = read_counts("total_sequence_length", call.input(kTotalLength), 1)[0];
  const std::optional<Tensor> query_seqlens = call.optional_input(kQuerySeqlens);
  const int64_t most = settings.evicts || query_seqlens ? INT32_MAX : past_capacity_ + queries;
  if (total < 1 || total > most) {
    fail("total_sequence_length is ", total, " but must be from 1 to ", most,
         ": it counts the past tokens and the new ones.");
  }
  present_capacity = settings.evicts ? past_capacity_ : std::max(total, past_capacity_);

  const bool adds_tokens = k.shape[kTokens] == queries;
  if (!adds_tokens && (query_seqlens || settings.evicts)) {
    fail("key has no tokens, but with query_seqlens or sliding_window_cache it must have ", queries,
         ", as query has.");
  }
  is_first_prompt_ = !query_seqlens && queries == total;
  const std::span last_tokens = read_counts("seqlens_k", call.input(kSeqlensK), batch);
  std::span<const int32_t> valid_queries;
  if (query_seqlens) valid_queries = read_counts("query_seqlens", *query_seqlens, batch);

  for (int64_t i = 0; i < batch; ++i) {
    const int64_t length = int64_t{last_tokens[i]} + 1;
    const int64_t count = query_seqlens ? valid_queries[i] : queries;
    if (count < 0 || count > queries) {
      fail("query_seqlens[", i, "] is ", count, " but must be from 0 to ", queries, ".");
    }
    const bool may_be_padded = is_first_prompt_ && !settings.evicts;
    const int64_t least = may_be_padded ? 1 : std::max<int64_t>(count, 1);
    if (length < least) {
      fail("seqlens_k[", i, "] is ", length - 1, " but must be at least ", least - 1,
           ": it is the last token's index, new tokens included.");
    }
    if (is_first_prompt_ && length > total) {
      fail("seqlens_k[", i, "] is ", length - 1, " but must be less than total_sequence_length, ",
           total, ".");
    }
    const int64_t start = is_first_prompt_ ? 0 : length - count;
    sequences.push_back({.start = start,
                         .queries = count,
                         .kept = adds_tokens ? start : length,
                         .added = adds_tokens ? count : 0,
                         .length = length});
    check_room(settings, i);
  }
}

void Step::check_room(const Settings& settings, int64_t sequence) const {
  if (settings.evicts) return;
  const Growth& growth = sequences[sequence];
  if (growth.kept > past_capacity_) {
    fail("seqlens_k[", sequence, "] is ", growth.length - 1, ", which needs ", growth.kept,
         " past tokens, but past_key has room for ", past_capacity_, ".");
  }
  if (growth.length > present_capacity) {
    fail("seqlens_k[", sequence, "] is ", growth.length - 1, " but present_key has room for ",
         present_capacity, " tokens. Raise total_sequence_length, or give a larger past.");
  }
}

void Step::read_bias(const Call& call) {
  bias = call.optional_input(kBias);
  if (!bias) return;
  const auto one_or = [&](int axis, int64_t size) { return bias->shape[axis] == 1 ? 1 : size; };
  check_shape("attention_bias", *bias,
              {one_or(0, q.shape[kBatch]), one_or(1, q.shape[kHeads]), q.shape[kTokens], kAny},
              "(batch or 1, heads or 1, queries, tokens)");
  for (const Growth& growth : sequences) {
    if (growth.length <= bias->shape[3]) continue;
    fail("attention_bias has shape ", shape_text(*bias), " but needs a column for each of ",
         growth.length, " tokens.");
  }
}

void Step::read_sink_logits(const Call& call, const Settings& settings) {
  sink_logits = call.optional_input(kHeadSink);
  if (sink_logits) return check_shape("head_sink", *sink_logits, {q.shape[kHeads]}, "(heads)");
  if (!settings.smooth_softmax) return;
  static float zero = 0;
  sink_logits = Tensor(&zero, kFloat32, {q.shape[kHeads]});
  sink_logits->strides[0] = 0;
}

void Step::read_positions(const Call& call) {
  const int64_t batch = q.shape[kBatch];
  const int64_t queries = q.shape[kTokens];
  if (q.size() == 0) return;
  const std::optional<Tensor> given = call.optional_input(kPositionIds);
  const char* source = given ? "position_ids" : "seqlens_k";
  const auto* ids = given ? static_cast<const int64_t*>(given->data) : nullptr;
  if (given) {
    // Further columns are harmless where only the first row is read.
    const bool may_be_wider = (batch == 1 || is_first_prompt_) && given->shape[1] > queries;
    check_shape(source, *given, {batch, may_be_wider ? kAny : queries}, "(batch, queries)");
    if (is_first_prompt_) rotary->check_position(ids[0], source);
  }
  positions_.resize(batch * queries);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    for (int64_t query = 0; query < sequences[sequence].queries; ++query) {
      const int64_t index = sequence * queries + query;
      int64_t position = sequences[sequence].start + query;
      // In a first prompt, the operator counts on from the first id, in every sequence.
      if (given) position = is_first_prompt_ ? ids[0] + query : ids[index];
      rotary->check_position(position, source);
      positions_[index] = position;
    }
  }
}

}  // namespace kvx::ort::gqa
