#include "cache/queue/queued_call.h"

#include <cstring>

#include "backend/devices.h"
#include "cache/attend/attend_call.h"
#include "cache/attend/step.h"

namespace kvx::core {

const Tensor* QueuedCall::hold(const Tensor* tensor) {
  return tensor ? &tensors_.emplace_back(*tensor) : nullptr;
}

void QueuedCall::set_append(const Tensor& k, const Tensor& v) {
  options_.k = hold(&k);
  options_.v = hold(&v);
}

Attention QueuedCall::set_attend(const Tensor& q, const AttendOptions& options) {
  const int layer = cache_->checked_layer("attend", layer_);
  const LayerLayout& layout = cache_->layout.layers[layer];
  const bool has_batch_axis = std::holds_alternative<Batch>(target_) && !counts_;
  const Checks checks{"attend", device()};
  checks.floats("q", q);
  checks.token_shape("q", q, layer,
                     has_batch_axis ? std::optional(std::ssize(members_)) : std::nullopt,
                     layout.keys.heads, layout.keys.dim, true);

  Attention result = AttendCall::result_shapes(q, layout.values.dim);
  result.out = options.out ? *options.out : allocate_like(result.out);
  result.lse = options.lse          ? std::optional(*options.lse)
               : options.return_lse ? std::optional(allocate_like(*result.lse))
                                    : std::nullopt;
  made_out_ = !options.out;
  made_lse_ = !options.lse;
  options_ = options;
  options_.out = &result.out;
  for (const Tensor** tensor : {&options_.k, &options_.v, &options_.mask, &options_.positions,
                                &options_.sink_logits, &options_.out, &options_.blocks}) {
    *tensor = hold(*tensor);
  }
  q_ = hold(&q);
  options_.lse = hold(result.lse ? &*result.lse : nullptr);
  return result;
}

void QueuedCall::run() {
  if (after) after->wait();
  LayerStep step(q_ ? "attend" : "append", *cache_, layer_, members_,
                 std::holds_alternative<Batch>(target_), counts_ ? Counts(*counts_) : std::nullopt);
  if (q_) {
    step.attend(*q_, options_);
  } else {
    step.append(*options_.k, *options_.v);
  }
  if (find_streams(device())) cache_->storage.manager().synchronize();
}

void QueuedCall::spoil() const noexcept {
  for (const Tensor* result :
       {made_out_ ? options_.out : nullptr, made_lse_ ? options_.lse : nullptr}) {
    if (!result) continue;
    constexpr uint8_t kNan = 0xff;  // in every float type
    try {
      if (after) after->wait();
      get_device(result->device).fill(*result, kNan);
    } catch (const std::exception&) {
      // The GPU has failed, so nobody can read the result either.
    }
  }
}

}  // namespace kvx::core
