// Which prefixes can be published and which can be used, in memory and in a store alike.
#pragma once

#include <cstdint>
#include <functional>

#include "cache/contents.h"
#include "kvx/cache.h"

namespace kvx::core {

// A prefix has a part for each layer group. The part after those, which this numbers, is the exact
// copies of its first tokens.
inline int exact_part(const Layout& layout) { return static_cast<int>(layout.layer_groups.size()); }

// Throws unless these can be the ids of the sequence's first tokens, as a model computed them.
void check_publishable(const Contents& contents, TokenIds tokens);

// Finds the longest prefix that a model can go on from, and that leaves at least one of `tokens`
// tokens to compute. It asks is_known(part, block) only of the first `known_blocks` blocks.
PrefixBlocks longest_prefix(const Layout& layout, int64_t tokens, int64_t known_blocks,
                            const std::function<bool(int, int64_t)>& is_known);

}  // namespace kvx::core
