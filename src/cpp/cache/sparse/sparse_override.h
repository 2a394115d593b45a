// Sparse options as the bindings and the C ABI get them: whole, and with names.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>

#include "base/message.h"
#include "kvx/options.h"

namespace kvx::core {

// These are the names that users write, in the order of the enums.
inline constexpr std::string_view kAnchorNames[] = {"quest", "mean",    "max",
                                                    "fixed", "dynamic", "sketch"};
inline constexpr std::string_view kRetrievalNames[] = {"layer", "kv_head", "q_head"};

inline std::string_view name_of(Anchor anchor) { return kAnchorNames[static_cast<int>(anchor)]; }
inline std::string_view name_of(Retrieval retrieval) {
  return kRetrievalNames[static_cast<int>(retrieval)];
}

// `names` is one of those lists.
template <class Enum>
Enum enum_named(std::span<const std::string_view> names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail("Sparse: '", name, "' is unknown.");
  return static_cast<Enum>(found - names.begin());
}

// Returns the rule of sparse options that are given for one call. It throws if they would also
// change the anchors, which the cache has made already.
SparseRule checked_override(const char* operation, const SparseOptions& of_call,
                            const std::optional<SparseOptions>& of_cache);

}  // namespace kvx::core
