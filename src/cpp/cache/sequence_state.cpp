#include "cache/sequence_state.h"

#include "base/message.h"
#include "cache/state.h"

namespace kvx::core {

SequenceState::SequenceState(std::shared_ptr<CacheState> cache)
    : cache_(std::move(cache)), listed_(std::make_unique<ListedContents>(*cache_)) {}

SequenceState::~SequenceState() { cache_->cache_lock().drop(std::move(listed_)); }

std::unique_lock<std::mutex> SequenceState::enter(const char* operation) const {
  std::unique_lock<std::mutex> lock = cache_->enter();
  check_live(operation);
  return lock;
}

void SequenceState::check_live(const char* operation) const {
  if (!is_freed()) return;
  fail(operation, ": the sequence was freed. Start a new one with cache.sequence().");
}

void SequenceState::check_between_steps(const char* operation) const {
  check_live(operation);
  contents().tokens.check_between_steps(operation);
}

SequenceState::ListedContents::ListedContents(CacheState& owner)
    : cache(owner), contents(std::in_place, owner.layout()) {
  const auto lock = cache.lock();
  entry = cache.add_sequence(*contents);
}

void SequenceState::ListedContents::release() noexcept {
  if (!contents) return;
  cache.remove_sequence(entry);
  contents.reset();
}

}  // namespace kvx::core
