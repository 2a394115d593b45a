#include "kvx/cache.h"

#include "base/message.h"
#include "cache/state.h"

namespace kvx {

Cache::Cache(const CacheOptions& options) : state_(std::make_shared<core::CacheState>(options)) {}

Sequence Cache::sequence() { return Sequence(state_); }

Batch Cache::batch(std::vector<Sequence> sequences) { return Batch(state_, std::move(sequences)); }

Sequence Cache::match(TokenIds tokens, std::string_view salt) {
  core::State unused;
  return core::resume(*this, tokens, salt, {.takes_stops = false}, unused);
}

void Cache::reserve(int64_t tokens) {
  if (tokens < 0) fail("reserve: tokens is ", tokens, " but must be 0 or more.");
  const auto lock = state_->enter();
  state_->pager().reserve("reserve", tokens);
}

void Cache::clear() {
  const auto lock = state_->lock_after_queue();
  state_->clear();
}

int64_t Cache::release_memory(bool spill) {
  const auto lock = state_->enter();
  return state_->release_memory(spill);
}

Buffers Cache::buffers(int64_t layer) const {
  const auto lock = state_->enter();
  return state_->storage().lend_planes(state_->checked_layer("buffers", layer));
}

uint64_t Cache::generation() const {
  const auto lock = state_->enter();
  return state_->pager().generation();
}

Stats Cache::stats() const {
  const auto lock = state_->lock_after_queue();
  return state_->stats();
}

}  // namespace kvx
