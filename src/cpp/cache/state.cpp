#include "cache/state.h"

#include <chrono>
#include <thread>

#include "base/message.h"
#include "cache/self_check.h"

namespace kvx::core {

CacheState::CacheState(const CacheOptions& options)
    : layout_(options), storage_(layout_, options), exact_(layout_, options, storage_.manager()) {
  storage_.set_evictor(&prefixes_);
  check_once_against_host(device().id());
}

int CacheState::checked_layer(const char* operation, int64_t layer) const {
  if (layer < 0 || layer >= std::ssize(layout_.layers)) {
    fail<std::out_of_range>(operation, ": layer is ", layer, " but the cache has layers 0 to ",
                            layout_.layers.size() - 1, ".");
  }
  return static_cast<int>(layer);
}

std::unique_lock<std::mutex> CacheState::lock_after_queue() {
  call_order_.wait_for_queued();
  return lock();
}

// Two threads can each wait for the other's cache, so the wait has a time limit. Past it, a call
// that needs the device fails.
void CacheState::wait_for_other_thread(std::unique_lock<std::mutex>& held) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  do {
    held.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    held = lock_after_queue();
  } while (storage_.manager().is_claimed_by_another_thread() &&
           std::chrono::steady_clock::now() < limit);
}

std::unique_lock<std::mutex> CacheState::enter() {
  std::unique_lock<std::mutex> held = lock_after_queue();
  if (storage_.manager().is_claimed_by_another_thread()) wait_for_other_thread(held);
  storage_.check_process();
  exact_.check_process();
  return held;
}

std::list<Contents*>::iterator CacheState::add_sequence(Contents& contents) {
  contents.recount(storage_);
  return sequences_.insert(sequences_.end(), &contents);
}

void CacheState::remove_sequence(std::list<Contents*>::iterator entry) noexcept {
  truncate(**entry, 0);
  sequences_.erase(entry);
  memory_keeper_.note_release();
}

void CacheState::share(const Contents& contents) noexcept {
  pager_.share(contents.tokens);
  exact_.share(contents.exact);
}

void CacheState::truncate(Contents& contents, int64_t length) noexcept {
  pager_.truncate(contents.tokens, length);
  contents.sparse.note_rollback(length);
  finish_shrinking(contents);
}

void CacheState::abandon_step(Contents& contents) noexcept {
  if (pager_.release_unwritten(contents.tokens)) {
    contents.sparse.note_rollback(contents.tokens.reserved_length());
  }
  finish_shrinking(contents);
}

void CacheState::finish_shrinking(Contents& contents) noexcept {
  if (contents.tokens.reserved_length() == 0) contents.sparse.set_has_written_anchors(false);
  exact_.truncate(contents.exact, contents.tokens);
  contents.recount(storage_);
}

void CacheState::admit(Contents& contents) noexcept {
  contents.recount(storage_);
  settle_memory();
}

void CacheState::unpin(const PinnedBlocks& pinned) noexcept {
  pager_.unpin(pinned);
  memory_keeper_.note_unpin();
}

void CacheState::clear() noexcept {
  pager_.clear();
  exact_.clear();
  exact_trimmer_.reset();
  prefixes_.clear();
  for (Contents* contents : sequences_) {
    pager_.forget_blocks(contents->tokens);
    exact_.forget_slots(contents->exact);
    contents->history = {};
    truncate(*contents, 0);
  }
  storage_.manager().release_workspace();
  settle_memory();
}

int64_t CacheState::release_memory(bool spill) {
  if (spill && !storage_.can_spill()) {
    fail("release_memory: spill is asked for, but the cache has no spill_dir. Build it with one.");
  }
  storage_.manager().check_ready();
  while (prefixes_.evict()) continue;
  return memory_keeper_.release(spill);
}

Stats CacheState::stats() {
  memory_keeper_.settle_releases();
  Stats stats = storage_.stats();
  stats.used_bytes += prefixes_.state_bytes();
  stats.resident_bytes += prefixes_.state_bytes() + memory_keeper_.stranded_bytes();
  stats.sequences = std::ssize(sequences_);
  stats.prefix_blocks = prefixes_.held_blocks();
  stats.prefix_hits = prefixes_.hits();
  stats.prefix_hit_tokens = prefixes_.hit_tokens();
  stats.exact_bytes = exact_.used_bytes();
  stats.available_tokens = storage_.available_tokens();
  return stats;
}

}  // namespace kvx::core
