#pragma once

#include <optional>
#include <string>

#include "kvx/cache.h"

namespace kvx::persist {

// Sequence::save under another model id, for adapters, which learn the model after they have made
// the cache.
void save_snapshot(const Sequence& sequence, const std::string& path,
                   std::optional<TokenIds> tokens, const std::string& model_id);

}  // namespace kvx::persist
