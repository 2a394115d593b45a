#pragma once

#include <optional>
#include <string>

#include "kvx/cache.h"

namespace kvx::persist {

// Sequence::save under another model id, for adapters, which learn the model after they have made
// the cache. `state` is what else their model needs to go on, and may be empty.
void save_snapshot(const Sequence& sequence, const std::string& path,
                   std::optional<TokenIds> tokens, const std::string& model_id,
                   std::string_view state);
// Cache::load, which also gives that state.
Sequence load_snapshot(Cache& cache, const std::string& path, std::string& state);

}  // namespace kvx::persist
