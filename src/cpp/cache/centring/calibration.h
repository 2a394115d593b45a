// Makes a layer's frame from the first tokens of a sequence. It runs on the host, once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/centring/frames.h"

namespace kvx::core {

// A frame is fixed when a layer reaches this many tokens. With the default exact tokens, no query
// has seen any code by then.
inline constexpr int64_t kFrameTokens = 32;
// The tokens before this one are often attention sinks, which are unlike the rest and do not count.
inline constexpr int64_t kFirstTypicalToken = 4;

// Adds queries, which are [tokens, heads, dim].
void add_queries(QueryPowers& powers, const RowLayout& keys, int query_heads,
                 std::span<const float> queries);

// The keys and values are those of the first kFrameTokens, as [tokens, heads, dim].
std::vector<uint8_t> calibrate(const LayerLayout& layer, std::span<const float> keys,
                               std::span<const float> values, const QueryPowers& powers);

}  // namespace kvx::core
