#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "cache/cache_lock.h"
#include "cache/contents.h"
#include "kvx/cache.h"

namespace kvx::core {

// What the handles of one Sequence share. The constructor takes the cache's lock. All else but the
// destructor, `cache` and `enter` needs it.
struct SequenceState {
 public:
  explicit SequenceState(std::shared_ptr<CacheState> cache);
  ~SequenceState();
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  CacheState& cache() const { return *cache_; }
  const std::shared_ptr<CacheState>& shared_cache() const { return cache_; }
  // The sequence must not be freed.
  Contents& contents() { return *listed_->contents; }
  const Contents& contents() const { return *listed_->contents; }

  // Takes the cache's lock, and checks that the sequence is not freed.
  std::unique_lock<std::mutex> enter(const char* operation) const;
  bool is_freed() const { return !listed_->contents; }
  void check_live(const char* operation) const;
  // Also checks that all layers have the same length.
  void check_between_steps(const char* operation) const;
  void free() noexcept { listed_->release(); }

 private:
  struct ListedContents final : Releasable {
    explicit ListedContents(CacheState& owner);
    void release() noexcept override;

    CacheState& cache;
    std::optional<Contents> contents;      // none once the sequence is freed
    std::list<Contents*>::iterator entry;  // in the cache's list of sequences
  };

  const std::shared_ptr<CacheState> cache_;
  std::unique_ptr<ListedContents> listed_;
};

// The members of a batch, or a lone sequence.
using Sequences = std::span<SequenceState* const>;

}  // namespace kvx::core
