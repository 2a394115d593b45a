// `accept` and `keep`, which both choose some of a sequence's tokens and drop the others.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cache/state.h"

namespace kvx::core {

// One sequence's part in such a call.
struct Selection {
  SequenceState* sequence;
  std::optional<int64_t> drafted;  // none for `keep`, which chooses among all tokens
  std::span<const int64_t> indices;
};

// Changes all of the sequences, or none. The caller holds the cache's lock.
void select_tokens(const char* operation, CacheState& cache, std::span<const Selection> selections);

}  // namespace kvx::core
