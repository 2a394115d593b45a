// From a public handle to the state behind it, for the parts of kvx that are not its methods.
#pragma once

#include <vector>

#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx::core {

// The one friend of the handles. Use the functions below it.
struct Access {
  static CacheState& cache(const Cache& cache) { return *cache.state_; }
  static CacheState& cache(const Batch& batch) { return *batch.cache_; }
  static SequenceState& state(const Sequence& sequence) { return *sequence.state_; }
  static Sequences members(const Batch& batch) { return batch.states_; }
  static Sequence make_sequence(std::shared_ptr<CacheState> cache) {
    return Sequence(std::move(cache));
  }
};

inline SequenceState& state_of(const Sequence& sequence) { return Access::state(sequence); }
inline Sequences members_of(const Batch& batch) { return Access::members(batch); }
inline CacheState& cache_of(const Cache& cache) { return Access::cache(cache); }
inline CacheState& cache_of(const Batch& batch) { return Access::cache(batch); }
inline CacheState& cache_of(const Sequence& sequence) { return state_of(sequence).cache(); }

// Makes an empty sequence in the same cache. It takes the cache's lock.
inline Sequence make_sibling(const Sequence& sequence) {
  return Access::make_sequence(state_of(sequence).shared_cache());
}

}  // namespace kvx::core
