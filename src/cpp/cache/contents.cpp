#include "cache/contents.h"

namespace kvx::core {
namespace {

// The sequence's state and handles, also those of the bindings, and its place in a step's lists.
constexpr int64_t kSequenceBytes = 1024;
// A table, and the least array that it allocates.
constexpr int64_t kTableBytes = sizeof(BlockTable) + 3 * kAllocationBytes;

}  // namespace

void Contents::recount(Storage& storage) noexcept {
  const Layout& layout = storage.layout();
  const int64_t layers = std::ssize(layout.layers);
  int64_t bytes = kSequenceBytes + layers * sizeof(int64_t);
  bytes += std::ssize(layout.layer_groups) * kTableBytes;
  if (layout.exact_layers > 0) bytes += layers * (sizeof(ExactCopy) + kAllocationBytes);
  bytes += history.positions().runs().capacity() * sizeof(PositionMap::Run);
  bytes += sparse.heap_bytes() + tokens.frames().heap_bytes();
  charge_.set(storage.heap(), bytes);
}

}  // namespace kvx::core
