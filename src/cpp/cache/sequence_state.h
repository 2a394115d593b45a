#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "cache/contents.h"
#include "kvx/cache.h"

namespace kvx::core {

// What the handles of one Sequence share. The constructor and the destructor take the cache's lock.
// All else but `cache` and `enter` needs it.
struct SequenceState {
 public:
  explicit SequenceState(std::shared_ptr<CacheState> cache);
  ~SequenceState();
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  CacheState& cache() const { return *cache_; }
  const std::shared_ptr<CacheState>& shared_cache() const { return cache_; }
  Contents& contents() { return contents_; }
  const Contents& contents() const { return contents_; }

  // Takes the cache's lock, and checks that the sequence is not freed.
  std::unique_lock<std::mutex> enter(const char* operation) const;
  bool is_freed() const { return is_freed_; }
  void check_live(const char* operation) const;
  // Also checks that all layers have the same length.
  void check_between_steps(const char* operation) const;
  void free() noexcept;

 private:
  const std::shared_ptr<CacheState> cache_;
  Contents contents_;
  std::list<Contents*>::iterator entry_;  // in the cache's list of sequences
  bool is_freed_ = false;
};

// The members of a batch, or a lone sequence.
using Sequences = std::span<SequenceState* const>;

}  // namespace kvx::core
