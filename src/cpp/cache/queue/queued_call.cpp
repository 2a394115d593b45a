#include "cache/queue/queued_call.h"

#include <utility>

#include "base/message.h"
#include "cache/attend/attend_call.h"
#include "cache/handles.h"

namespace kvx::core {

QueuedCall::QueuedCall(const Sequence& sequence, int64_t layer)
    : handle_(sequence),
      cache_(cache_of(sequence)),
      layer_(layer),
      lone_member_(&state_of(sequence)),
      target_{.members = {&lone_member_, 1}} {
  mark_current_stream();
}

QueuedCall::QueuedCall(const Batch& batch, int64_t layer, Counts counts)
    : handle_(batch),
      cache_(cache_of(batch)),
      layer_(layer),
      target_{.members = members_of(std::get<Batch>(handle_)), .is_batch = true} {
  if (counts) {
    counts_.assign(counts->begin(), counts->end());
    target_.counts = counts_;
  }
  mark_current_stream();
}

QueuedCall::~QueuedCall() {
  while (const char* const message = warnings_.take()) warn(message);
}

void QueuedCall::mark_current_stream() {
  if (current_no_wait() && is_shared_gpu(device().id())) {
    fail<DeviceError>("a queue's calls cannot go into a command buffer. Make this call directly.");
  }
  if (Streams* const streams = device().streams()) start_after(streams->mark());
}

void QueuedCall::set_append(const Tensor& k, const Tensor& v) {
  arguments_.copy_from({.k = &k, .v = &v});
}

Attention QueuedCall::set_attend(const Tensor& q, const AttendOptions& options) {
  const int layer = cache_.checked_layer("attend", layer_);
  check_queries({"attend", device().id()}, cache_.layout(), layer, target_, q);
  const Attention shapes = result_shapes(q, cache_.layout().layers[layer].values.dim);
  const auto allocate = [this](const Tensor& like) {
    return allocated_results_.emplace_back(allocate_like(like));
  };
  Attention results{options.out ? *options.out : allocate(shapes.out), std::nullopt};
  if (options.lse) {
    results.lse = *options.lse;
  } else if (options.return_lse) {
    results.lse = allocate(*shapes.lse);
  }

  AttendOptions with_results = options;
  with_results.out = &results.out;
  with_results.lse = results.lse ? &*results.lse : nullptr;
  arguments_.copy_from(with_results);
  q_ = q;
  return results;
}

std::exception_ptr QueuedCall::run_in_turn(std::exception_ptr earlier_error) noexcept {
  std::exception_ptr error = std::move(earlier_error);
  cache_.call_order().wait_for_turn(ticket_);
  bool has_run = false;
  try {
    if (!error && !is_cancelled_) {
      run();
      has_run = true;
    }
  } catch (const Interrupted&) {
    // Whoever cancelled the call expects no error.
  } catch (...) {
    error = std::current_exception();
  }
  warnings_ = std::exchange(thread_warnings(), {});
  if (!has_run) fill_results_with_nan();
  cache_.call_order().finish_turn();
  return error;
}

void QueuedCall::run() {
  if (inputs_ready_) inputs_ready_->wait();
  const ScopedInterruption scope(is_stoppable_ ? static_cast<Interruption*>(this) : nullptr);
  LayerStep step(q_ ? "attend" : "append", cache_, layer_, target_);
  if (q_) {
    step.attend(*q_, arguments_.options);
  } else {
    step.append(*arguments_.options.k, *arguments_.options.v);
  }
  // The caller cannot order its own work after this thread's stream.
  if (device().streams()) cache_.storage().manager().synchronize();
}

void QueuedCall::fill_results_with_nan() const noexcept {
  constexpr uint8_t kNanByte = 0xff;  // in every float type
  for (const Tensor& result : allocated_results_) {
    try {
      Device& holder = get_device(result.device);
      // The stream that the result was allocated in may still be using its memory.
      if (inputs_ready_ && holder.streams()) inputs_ready_->wait();
      holder.fill(result, kNanByte);
    } catch (const std::exception&) {
      // The GPU has failed, so nobody can read the result either.
    }
  }
}

}  // namespace kvx::core
