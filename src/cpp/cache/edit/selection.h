#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cache/state.h"

namespace kvx::core {

// One sequence's part in an `accept` or a `keep`.
struct Selection {
  SequenceState* sequence;
  std::optional<int64_t> drafted;  // none for `keep`, which chooses among all tokens
  std::span<const int64_t> indices;
};

// Packs the chosen tokens together in every layer, and drops the others: in all of the sequences,
// or in none. The caller holds the cache's lock.
void select_tokens(const char* operation, CacheState& cache, std::span<const Selection> selections);

}  // namespace kvx::core
