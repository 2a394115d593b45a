#include "kvx/cache.h"

#include <algorithm>

#include "base/message.h"
#include "cache/state.h"

namespace kvx {

Cache::Cache(const CacheOptions& options) : state_(std::make_shared<core::CacheState>(options)) {}

Sequence Cache::sequence() { return Sequence(state_); }

Batch Cache::batch(std::vector<Sequence> sequences) { return Batch(state_, std::move(sequences)); }

void Cache::reserve(int64_t tokens) {
  if (tokens < 0) fail("reserve: tokens is ", tokens, " but must be 0 or more.");
  const int64_t block_size = state_->layout.block_size;
  const auto lock = state_->enter();
  std::ranges::fill(state_->scratch.demand, tokens / block_size + (tokens % block_size != 0));
  state_->storage.make_room("reserve", state_->scratch.demand);
}

void Cache::clear() {
  const auto lock = state_->enter_to_release();
  state_->clear();
  state_->storage.manager().release_workspace();
}

int64_t Cache::release_memory(bool spill) {
  const auto lock = state_->enter();
  if (spill && !state_->storage.can_spill()) {
    fail("release_memory: spill is asked for, but the cache has no spill_dir. Build it with one.");
  }
  state_->storage.manager().check_ready();
  while (state_->prefixes.evict()) continue;
  state_->scratch.prior = {};
  const int64_t bytes = state_->storage.release(spill);
  return bytes + state_->exact.release_memory(spill);
}

Buffers Cache::buffers(int64_t layer) const {
  const auto lock = state_->enter();
  return state_->storage.buffers(state_->checked_layer("buffers", layer));
}

uint64_t Cache::generation() const {
  const auto lock = state_->enter();
  return state_->generation();
}

Stats Cache::stats() const {
  const auto lock = state_->enter_to_release();
  Stats stats = state_->storage.stats();
  stats.sequences = std::ssize(state_->sequences);
  stats.prefix_blocks = state_->prefixes.held_blocks();
  stats.prefix_hits = state_->prefix_hits;
  stats.prefix_hit_tokens = state_->prefix_hit_tokens;
  stats.exact_bytes = state_->exact.used_bytes();
  return stats;
}

}  // namespace kvx
