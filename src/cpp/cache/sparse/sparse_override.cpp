#include "cache/sparse/sparse_override.h"

#include <string>

#include "base/message.h"

namespace kvx::core {

SparseRule checked_override(const char* operation, const SparseOptions& of_call,
                            const std::optional<SparseOptions>& of_cache) {
  // The call itself refuses any rule if the cache is not sparse.
  if (!of_cache) return of_call.rule;
  const auto refuse = [&](const char* name, const std::string& given, const std::string& made) {
    fail(operation, ": ", name, " is ", given, ", but the cache's anchors were made with ", made,
         ". Keep the cache's value, as another anchor needs another cache.");
  };
  if (of_call.anchor != of_cache->anchor) {
    refuse("anchor", text("'", name_of(of_call.anchor), "'"),
           text("'", name_of(of_cache->anchor), "'"));
  }
  if (of_call.anchor_samples != of_cache->anchor_samples) {
    refuse("anchor_samples", text(of_call.anchor_samples), text(of_cache->anchor_samples));
  }
  return of_call.rule;
}

}  // namespace kvx::core
