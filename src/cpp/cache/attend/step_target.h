// The sequences that a step is for, and the checks that its tensors fit them. None needs a lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "backend/checks.h"
#include "backend/layout.h"
#include "cache/sequence_state.h"
#include "kvx/cache.h"

namespace kvx::core {

// The sequences of a step, and how the caller's tensors hold their tokens.
struct StepTarget {
  Sequences members;
  bool is_batch = false;
  Counts counts = {};  // for a batch whose tensors are packed

  // The size of the tensors' batch axis, if they have one.
  std::optional<int64_t> batch_axis() const {
    if (!is_batch || counts) return std::nullopt;
    return std::ssize(members);
  }
};

// The tensor must have the shape [(batch,) tokens, heads, dim].
inline int64_t count_tokens(const Tensor& tensor) { return tensor.shape[tensor.ndim - 3]; }

// Throws unless `counts` has a number of tokens for each sequence.
void check_counts(const char* operation, std::span<const int64_t> counts, size_t sequences);
// These throw unless the tensors can be the queries, or the new tokens, of that step and layer.
void check_queries(const Checks& checks, const Layout& layout, int layer, const StepTarget& target,
                   const Tensor& q);
void check_keys_and_values(const Checks& checks, const Layout& layout, int layer,
                           const StepTarget& target, const Tensor& k, const Tensor& v);
// Checks the queries, and the keys and values if the options have any.
void check_attend_tensors(const Checks& checks, const Layout& layout, int layer,
                          const StepTarget& target, const Tensor& q, const AttendOptions& options);

}  // namespace kvx::core
