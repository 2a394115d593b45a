#include "cache/queue/deferred_step.h"

#include "backend/no_wait.h"
#include "base/arithmetic.h"
#include "base/message.h"
#include "base/scope_exit.h"
#include "cache/attend/tensor_options.h"
#include "cache/centring/calibration.h"
#include "cache/handles.h"

namespace kvx::core {

void DeferredChain::fail(const std::string& reason) {
  const std::lock_guard lock(running_);
  note_failure(reason);
}

void DeferredChain::note_failure(const std::string& reason) {
  if (has_failed_) return;
  failure_ = reason;
  has_failed_ = true;
}

void DeferredChain::pass_on_warnings() {
  const std::lock_guard lock(warning_mutex_);
  while (const char* const message = warnings_.take()) warn(message);
}

DeferredStep::DeferredStep(std::shared_ptr<DeferredChain> chain, DeferredCall call)
    : chain_(std::move(chain)), call_(std::move(call)), device_(cache().device().id()) {
  cache().checked_layer("attend", call_->layer);
}

CacheState& DeferredStep::cache() const {
  return std::visit([](const auto& target) -> CacheState& { return cache_of(target); },
                    call_->target);
}

bool DeferredStep::claim_room(int64_t tokens) {
  CacheState& state = cache();
  const Batch* const batch = std::get_if<Batch>(&call_->target);
  const int64_t sequences = batch ? std::ssize(members_of(*batch)) : 1;
  // Each sequence counts one extra block, as it may have to copy a last block that it shares.
  const int64_t blocks = sequences * (ceil_div(tokens, state.layout().block_size) + 1);
  const auto lock = state.enter();
  for (int shape = 0; shape < state.exact().shapes(); ++shape) {
    if (state.exact().shape_storage(shape).has_spilled()) return false;
  }
  const std::vector<int64_t> counts(state.layout().layer_groups.size(),
                                    state.deferred_blocks() + blocks);
  if (!state.storage().has_room_for(counts)) return false;
  state.deferred_blocks() += blocks;
  claimed_blocks_ += blocks;
  return true;
}

bool DeferredStep::can_encode(int64_t first_index, double products) const {
  const Layout& layout = cache().layout();
  // The host chooses blocks, and makes a frame from the first tokens.
  if (layout.sparse || products > kMostProducts) return false;
  return !layout.layers[call_->layer].is_centred() || first_index >= kFrameTokens;
}

void DeferredStep::run(const DeferredTensors& tensors) {
  const std::lock_guard lock(chain_->running_);
  const ScopeExit end([this] {
    finish();
    const std::lock_guard warning_lock(chain_->warning_mutex_);
    while (const char* const message = thread_warnings().take()) chain_->warnings_.add(message);
  });
  if (chain_->has_failed()) {
    kvx::fail<std::runtime_error>("kvx skips this step, as one before it failed: ",
                                  chain_->failure());
  }
  if (!call_)
    kvx::fail<std::runtime_error>("a step of kvx's can run only once. Do not compile it.");
  try {
    call_with(tensors);
  } catch (const std::exception& error) {
    chain_->note_failure(error.what());
    throw;
  }
}

void DeferredStep::abandon(const std::string& reason) {
  const std::lock_guard lock(chain_->running_);
  chain_->note_failure(reason);
  finish();
}

void DeferredStep::call_with(const DeferredTensors& tensors) {
  const AttendOptions options{.k = tensors.k,
                              .v = tensors.v,
                              .causal = call_->causal,
                              .scale = call_->scale,
                              .mask = tensors.mask,
                              .positions = pointer_or_null(call_->positions),
                              .sink_logits = tensors.sink_logits,
                              .out = tensors.out};
  const int64_t layer = call_->layer;
  if (Batch* const batch = std::get_if<Batch>(&call_->target)) {
    if (!tensors.q) return batch->append(layer, *tensors.k, *tensors.v, call_->counts);
    batch->attend(layer, *tensors.q, options, call_->counts);
  } else {
    Sequence& sequence = std::get<Sequence>(call_->target);
    if (!tensors.q) return sequence.append(layer, *tensors.k, *tensors.v);
    sequence.attend(layer, *tensors.q, options);
  }
}

void DeferredStep::finish() noexcept {
  if (!call_) return;
  cache().deferred_blocks() -= claimed_blocks_;
  call_.reset();
}

}  // namespace kvx::core
