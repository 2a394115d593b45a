#pragma once

#include "cache/edit/history.h"
#include "cache/exact/exact_copy.h"
#include "cache/paging/paged_tokens.h"
#include "cache/paging/storage.h"
#include "cache/sparse/sparse_state.h"

namespace kvx::core {

// What a sequence holds: one piece for each part of the cache, which only that part changes.
// A fork copies this, and then has the cache share its blocks.
struct Contents {
  explicit Contents(const Layout& layout) : tokens(layout), exact(layout), sparse(layout) {}

  // Charges the cache for the heap memory of all but the tables and lists of slots, which their
  // blocks' allocators count.
  void recount(Storage& storage) noexcept;

  PagedTokens tokens;
  EditHistory history;
  ExactCopies exact;
  SparseState sparse;

 private:
  HeapCharge charge_;
};

}  // namespace kvx::core
