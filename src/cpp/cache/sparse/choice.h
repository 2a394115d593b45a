#pragma once

#include <cstdint>
#include <vector>

#include "kvx/options.h"

namespace kvx::core {

// The blocks that one layer's latest sparse step saw: the first, the picked, and the last.
struct Choice {
  int64_t per_list() const { return std::ssize(blocks) / lists; }

  int lists = 0;  // 0 if there is no choice
  std::vector<int32_t> blocks;
  SparseRule rule;
  int64_t picked_at = 0;  // the sequence's length when the picks were made
  int64_t used_at = 0;
};

}  // namespace kvx::core
