// What publishing and matching mean, in memory and for a store.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cache/state.h"

namespace kvx::core {

// Throws unless these can be the ids of the sequence's first tokens, as a model computed them.
void check_publishable(const SequenceState& sequence, TokenIds tokens);

// The slots of some of the first exact tokens, layer by layer. None if one is lost.
std::vector<int32_t> exact_slots(const Contents& contents, int64_t start, int64_t count);

// A sequence that holds the sink blocks, and in each group the blocks from `firsts` to `blocks`.
struct Prefix {
  int64_t blocks = 0;
  std::vector<int64_t> firsts;
};

// The longest prefix that the model can go on from, leaving at least one of `tokens` tokens.
// known(group, block) is as PrefixIndex::has, and is asked only of the first `known_blocks` blocks.
Prefix longest_prefix(const Layout& layout, int64_t tokens, int64_t known_blocks,
                      const std::function<bool(int, int64_t)>& known);

}  // namespace kvx::core
