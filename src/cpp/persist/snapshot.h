#pragma once

#include <optional>
#include <string>

#include "kvx/cache.h"

namespace kvx::persist {

// What a snapshot holds beside its sequence.
struct SnapshotExtras {
  std::optional<TokenIds> tokens;
  const Metadata& metadata;
  // Adapters learn the model after they have made the cache, so this need not be the cache's.
  const std::string& model_id;
  // What else their model needs to go on.
  std::string_view state = {};
};

void save_snapshot(const Sequence& sequence, const std::string& path, const SnapshotExtras& extras);
// Cache::load, which also gives that state.
Sequence load_snapshot(Cache& cache, const std::string& path, std::string& state);

}  // namespace kvx::persist
