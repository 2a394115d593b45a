// Reads the operators' arguments, with the meaning that the stock kernels give them.
#include "call.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <sstream>
#include <string>

namespace kvx::executorch_host {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw BadCall(message.str());
}

std::string shape_text(const aten::Tensor& tensor) {
  std::string text;
  for (const auto size : tensor.sizes()) {
    text += text.empty() ? "(" : ", ";
    text += std::to_string(size);
  }
  return text + ")";
}

// Hands out the arguments in order. EValue's own accessors abort on a wrong type.
class Reader {
 public:
  explicit Reader(Arguments arguments) : arguments_(arguments) {}

  const aten::Tensor* tensor(const char* name) {
    const aten::Tensor& tensor = take(name, runtime::Tag::Tensor, "a tensor").toTensor();
    if (tensor.numel() > 0 && tensor.const_data_ptr() == nullptr) {
      refuse(name, " has no memory. Set the method's inputs and outputs before it runs.");
    }
    return &tensor;
  }

  int64_t integer(const char* name) { return take(name, runtime::Tag::Int, "an integer").toInt(); }
  double number(const char* name) { return take(name, runtime::Tag::Double, "a float").toDouble(); }
  bool flag(const char* name) { return take(name, runtime::Tag::Bool, "a bool").toBool(); }
  void skip() { ++next_; }

  // Passes over an optional argument that is absent, and says whether it was.
  bool skip_none() {
    if (next_ >= arguments_.size() || !arguments_[next_]->isNone()) return false;
    skip();
    return true;
  }

 private:
  runtime::EValue& take(const char* name, runtime::Tag tag, const char* kind) {
    if (next_ >= arguments_.size() || arguments_[next_]->tag != tag) {
      refuse(name, " is not ", kind, ". Export the model with the ExecuTorch that runs it.");
    }
    return *arguments_[next_++];
  }

  Arguments arguments_;
  size_t next_ = 0;
};

// Reads the arguments with which both operators end.
void read_options(Reader& reader, Call& call) {
  if (!reader.skip_none()) call.mask = reader.tensor("attn_mask");
  reader.skip();  // The stock kernels ignore the dropout probability too.
  call.causal = reader.flag("is_causal");
  if (!reader.skip_none()) call.scale = reader.number("scale");
  call.out = reader.tensor("out");
}

void check_cache(const char* name, const aten::Tensor& cache, const aten::Tensor& query) {
  const bool has_batch = cache.size(0) >= query.size(0);
  const bool groups_heads = cache.size(2) > 0 && query.size(2) % cache.size(2) == 0;
  if (!has_batch || !groups_heads || cache.size(3) != query.size(3)) {
    refuse(name, " has shape ", shape_text(cache), " but query has ", shape_text(query),
           ". It needs query's batch and head size, and heads that divide query's.");
  }
}

void check_caches(const Call& call) {
  check_cache("the key cache", *call.key_cache, *call.query);
  check_cache("the value cache", *call.value_cache, *call.query);
  if (call.key_cache->size(2) != call.value_cache->size(2) ||
      call.key_cache->size(1) < call.value_cache->size(1)) {
    refuse("the key cache has shape ", shape_text(*call.key_cache), " but the value cache has ",
           shape_text(*call.value_cache), ". Give them the same tokens and heads.");
  }
}

void check_room(int64_t start_pos, int64_t least_start, int64_t count, int64_t capacity) {
  if (start_pos < least_start || start_pos > capacity - count) {
    refuse("start_pos is ", start_pos, " and the call has ", count, " tokens, but the cache holds",
           " positions 0 to ", capacity - 1, ". Stay within them, or export a longer context.");
  }
}

// A mask covers the whole cache, as a ring buffer needs, and start_pos then means nothing.
int64_t tokens_under_mask(const Call& call) {
  const int64_t queries = call.query->size(1);
  const int64_t capacity = call.value_cache->size(1);
  const aten::Tensor& mask = *call.mask;
  if (call.causal) refuse("attn_mask and is_causal are both set. Put causality in the mask.");
  if (mask.numel() > 0 && (mask.size(0) != queries || mask.size(1) != capacity)) {
    refuse("attn_mask has shape ", shape_text(mask), " but must be (queries, cache tokens) = (",
           queries, ", ", capacity, ").");
  }
  return capacity;
}

// Without a mask, attention ends at the last query's position even if it is not causal.
int64_t tokens_without_mask(const Call& call) {
  const int64_t queries = call.query->size(1);
  const int64_t capacity = call.value_cache->size(1);
  // Cross-attention can have more queries than tokens, and then starts before position 0.
  check_room(call.start_pos, call.causal ? 0 : INT64_MIN, queries, capacity);
  const int64_t end = call.start_pos + queries;
  return end > 0 ? end : capacity;
}

void check_new_tokens(const char* name, const aten::Tensor& rows, const aten::Tensor& cache,
                      int64_t start_pos) {
  if (rows.size(0) != cache.size(0) || rows.size(2) != cache.size(2) ||
      rows.size(3) != cache.size(3)) {
    refuse(name, " has shape ", shape_text(rows), " but its cache has ", shape_text(cache),
           ". Only their tokens, on axis 1, may differ.");
  }
  check_room(start_pos, 0, rows.size(1), cache.size(1));
}

void resize_out(const Call& call) {
  if (runtime::resize_tensor(*call.out, call.query->sizes()) != runtime::Error::Ok) {
    refuse("out has shape ", shape_text(*call.out), " and cannot take query's, ",
           shape_text(*call.query), ". Export the model with a dynamic shape that allows it.");
  }
}

void complete(Call& call) {
  check_caches(call);
  call.tokens = call.mask ? tokens_under_mask(call) : tokens_without_mask(call);
  // An empty mask hides nothing.
  if (call.mask && call.mask->numel() == 0) call.mask = nullptr;
  resize_out(call);
}

}  // namespace

Call read_custom_sdpa(Arguments arguments) {
  Reader reader(arguments);
  Call call;
  call.query = reader.tensor("query");
  call.key_cache = reader.tensor("key");
  call.value_cache = reader.tensor("value");
  call.start_pos = reader.integer("start_pos");
  read_options(reader, call);
  complete(call);
  return call;
}

Call read_sdpa_with_kv_cache(Arguments arguments) {
  Reader reader(arguments);
  Call call;
  call.query = reader.tensor("query");
  call.new_keys = reader.tensor("key");
  call.new_values = reader.tensor("value");
  call.key_cache = reader.tensor("key_cache");
  call.value_cache = reader.tensor("value_cache");
  call.start_pos = reader.integer("start_pos");
  reader.skip();  // The stock kernel also counts tokens by the tensors' shapes, not by seq_len.
  read_options(reader, call);
  check_new_tokens("key", *call.new_keys, *call.key_cache, call.start_pos);
  check_new_tokens("value", *call.new_values, *call.value_cache, call.start_pos);
  complete(call);
  return call;
}

}  // namespace kvx::executorch_host
