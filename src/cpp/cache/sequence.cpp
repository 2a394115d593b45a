#include <algorithm>

#include "base/message.h"
#include "cache/attend/step.h"
#include "cache/edit/selection.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {

using core::CacheState;
using core::Contents;

Sequence::Sequence(std::shared_ptr<CacheState> cache)
    : state_(std::make_shared<core::SequenceState>(std::move(cache))) {}

void Sequence::append(int64_t layer, const Tensor& k, const Tensor& v) {
  core::SequenceState* const self = state_.get();
  core::LayerStep("append", *self->cache, layer, {&self, 1}, false, {}).append(k, v);
}

Attention Sequence::attend(int64_t layer, const Tensor& q, const AttendOptions& options) {
  core::SequenceState* const self = state_.get();
  return core::LayerStep("attend", *self->cache, layer, {&self, 1}, false, {}).attend(q, options);
}

void Sequence::truncate(int64_t length) {
  const auto lock = state_->enter("truncate");
  const int64_t held = state_->contents.length();
  if (length < 0 || length > held) {
    fail("truncate: the new length is ", length, " but must be from 0 to ", held,
         ", the number of tokens that every layer holds.");
  }
  state_->contents.check_reach("truncate", length);
  state_->cache->truncate(state_->contents, length);
  Contents& contents = state_->contents;
  if (length == 0 && held > 0) contents.positions = {};
  if (contents.edited_from >= length && contents.positions.runs().empty())
    contents.edited_from = {};
}

void Sequence::accept(int64_t drafted, std::span<const int64_t> indices) {
  const auto lock = state_->enter("accept");
  const core::Selection selection{state_.get(), drafted, indices};
  core::select_tokens("accept", *state_->cache, {&selection, 1});
}

void Sequence::keep(std::span<const int64_t> indices) {
  const auto lock = state_->enter("keep");
  const core::Selection selection{state_.get(), {}, indices};
  core::select_tokens("keep", *state_->cache, {&selection, 1});
}

Sequence Sequence::fork() const {
  Sequence child(state_->cache);
  const auto lock = state_->enter("fork");
  state_->check_between_steps("fork");
  child.state_->contents = state_->contents.clone();
  state_->cache->hold(child.state_->contents);
  return child;
}

Sequence core::Access::fork_in_mid_step(const Sequence& sequence) {
  CacheState& cache = *sequence.state_->cache;
  Sequence child(sequence.state_->cache);
  const auto lock = sequence.state_->enter("fork");
  Contents& contents = child.state_->contents = sequence.state_->contents.clone();
  cache.hold(contents);
  // Both will write the slots of the open step, so the child gets its own.
  const auto begin = [&](int group) { return contents.place(group, contents.length()); };
  const auto end = [&](int group) { return contents.place(group, contents.claimed); };
  for (int group = 0; group < cache.groups(); ++group) {
    cache.scratch.tallied.clear();
    cache.scratch.demand[group] = cache.tally_shared(contents, group, begin(group), end(group));
  }
  cache.storage.make_room("fork", cache.scratch.demand);
  cache.scratch.moves.reserve(std::ranges::max(cache.scratch.demand));
  for (int group = 0; group < cache.groups(); ++group) {
    cache.unshare(contents, group, begin(group), end(group));
  }
  return child;
}

void core::Access::set_checkpoint(Sequence& sequence, bool on) {
  const auto lock = sequence.state_->enter("checkpoint");
  Contents& contents = sequence.state_->contents;
  contents.checkpoint = on ? std::optional(contents.length()) : std::nullopt;
}

void Sequence::free() {
  CacheState& cache = *state_->cache;
  const auto lock = cache.enter_to_release();
  if (state_->freed) return;
  cache.truncate(state_->contents, 0);
  cache.sequences.erase(state_->entry);
  state_->freed = true;
}

int64_t Sequence::length() const {
  const auto lock = state_->enter("len");
  return state_->contents.length();
}

int64_t Sequence::length(int64_t layer) const {
  const auto lock = state_->enter("length");
  return state_->contents.lengths[state_->cache->checked_layer("length", layer)];
}

int64_t Sequence::position() const {
  const auto lock = state_->enter("position");
  return state_->contents.positions.position(state_->contents.length());
}

}  // namespace kvx
