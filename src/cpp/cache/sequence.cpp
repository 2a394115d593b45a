#include "base/message.h"
#include "cache/attend/step.h"
#include "cache/edit/selection.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {

Sequence::Sequence(std::shared_ptr<core::CacheState> cache)
    : state_(std::make_shared<core::SequenceState>(std::move(cache))) {}

void Sequence::append(int64_t layer, const Tensor& k, const Tensor& v) {
  core::SequenceState* const member = state_.get();
  core::LayerStep("append", state_->cache(), layer, {.members = {&member, 1}}).append(k, v);
}

Attention Sequence::attend(int64_t layer, const Tensor& q, const AttendOptions& options) {
  core::SequenceState* const member = state_.get();
  return core::LayerStep("attend", state_->cache(), layer, {.members = {&member, 1}})
      .attend(q, options);
}

void Sequence::truncate(int64_t length) {
  const auto lock = state_->enter("truncate");
  core::Contents& contents = state_->contents();
  const int64_t held = contents.tokens.length();
  if (length < 0 || length > held) {
    fail("truncate: the new length is ", length, " but must be from 0 to ", held,
         ", the number of tokens that every layer holds.");
  }
  contents.tokens.check_can_go_back("truncate", length);
  state_->cache().truncate(contents, length);
  contents.history.note_truncate(held, length);
  state_->cache().settle_memory();
}

void Sequence::accept(int64_t drafted, std::span<const int64_t> indices) {
  const auto lock = state_->enter("accept");
  const core::Selection selection{state_.get(), drafted, indices};
  core::select_tokens("accept", state_->cache(), {&selection, 1});
}

void Sequence::keep(std::span<const int64_t> indices) {
  const auto lock = state_->enter("keep");
  const core::Selection selection{state_.get(), std::nullopt, indices};
  core::select_tokens("keep", state_->cache(), {&selection, 1});
}

Sequence Sequence::fork() const {
  Sequence child(state_->shared_cache());
  const auto lock = state_->enter("fork");
  state_->check_between_steps("fork");
  child.state_->contents() = core::Contents(state_->contents());
  state_->cache().share(child.state_->contents());
  state_->cache().admit(child.state_->contents());
  return child;
}

void Sequence::free() {
  const auto lock = state_->cache().lock_after_queue();
  state_->free();
  state_->cache().settle_memory();
}

void Sequence::publish(TokenIds tokens, std::string_view salt) const {
  core::publish_with(*this, tokens, salt, {});
}

int64_t Sequence::length() const {
  const auto lock = state_->enter("len");
  return state_->contents().tokens.length();
}

int64_t Sequence::length(int64_t layer) const {
  const auto lock = state_->enter("length");
  return state_->contents().tokens.length(state_->cache().checked_layer("length", layer));
}

int64_t Sequence::position() const {
  const auto lock = state_->enter("position");
  const core::Contents& contents = state_->contents();
  return contents.history.positions().position_of(contents.tokens.length());
}

}  // namespace kvx
