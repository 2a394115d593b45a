#include "cache/sequence_state.h"

#include "base/message.h"
#include "cache/state.h"

namespace kvx::core {

SequenceState::SequenceState(std::shared_ptr<CacheState> cache)
    : cache_(std::move(cache)), contents_(cache_->layout()) {
  const auto lock = cache_->lock();
  entry_ = cache_->add_sequence(contents_);
}

SequenceState::~SequenceState() {
  const auto lock = cache_->lock();
  free();
}

std::unique_lock<std::mutex> SequenceState::enter(const char* operation) const {
  std::unique_lock<std::mutex> lock = cache_->enter();
  check_live(operation);
  return lock;
}

void SequenceState::check_live(const char* operation) const {
  if (!is_freed_) return;
  fail(operation, ": the sequence was freed. Start a new one with cache.sequence().");
}

void SequenceState::check_between_steps(const char* operation) const {
  check_live(operation);
  contents_.tokens.check_between_steps(operation);
}

void SequenceState::free() noexcept {
  if (is_freed_) return;
  cache_->remove_sequence(entry_);
  is_freed_ = true;
}

}  // namespace kvx::core
