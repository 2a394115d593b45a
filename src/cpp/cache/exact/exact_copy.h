// Which of a sequence's first and latest tokens also have an unquantized copy, and where it is.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/layout.h"
#include "cache/paging/block_allocator.h"

namespace kvx::core {

// One layer's copies: those of the tokens [0, first_end()), then of [latest_begin(), length()).
class ExactCopy {
 public:
  int64_t first_end() const { return first_end_; }
  int64_t latest_begin() const { return latest_begin_; }
  int64_t length() const { return latest_begin_ + std::ssize(slots_) - first_end_; }
  std::span<const int32_t> slots() const { return slots_; }

  bool has(int64_t index) const { return index < first_end_ || index >= latest_begin_; }
  // The slot of a token that it has.
  int32_t slot_of(int64_t index) const {
    return slots_[index < first_end_ ? index : index - latest_begin_ + first_end_];
  }
  // Whether any query has attended since the latest append.
  bool was_attended() const { return was_attended_; }
  // Whether copies of the latest append went before any query had attended, with no edit since.
  bool was_dropped_unattended() const { return length_at_unattended_drop_ == length(); }

 private:
  friend class ExactStore;

  std::vector<int32_t> slots_;
  int64_t first_end_ = 0;
  int64_t latest_begin_ = 0;
  int64_t length_at_unattended_drop_ = -1;
  bool was_attended_ = false;
};

// All layers' copies. Copying this shares no slot: only the ExactStore changes who holds one.
class ExactCopies {
 public:
  explicit ExactCopies(const Layout& layout)
      : layers_(layout.exact_layers ? layout.layers.size() : 0) {}

  // The layer must be one that keeps copies.
  const ExactCopy& operator[](int layer) const { return layers_[layer]; }
  // The number of tokens in the latest append to any of those layers.
  int64_t latest_append() const { return latest_append_; }

 private:
  friend class ExactStore;

  std::vector<ExactCopy> layers_;  // empty if no layer keeps copies
  // The layer that still has a copy of a whole long append, until the step moves on.
  std::optional<int> long_layer_;
  int64_t latest_append_ = 0;
};

}  // namespace kvx::core
