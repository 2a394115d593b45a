// Checks of a caller's tensors, and their translation for the kernels.
#pragma once

#include <cstdint>
#include <string>

#include "core/jobs.h"
#include "kvx/tensor.h"

namespace kvx::core {

// Each check throws an error that starts with the operation and names the tensor.
struct Checks {
  const char* operation;
  DLDevice device;

  void reachable(const char* name, const Tensor& tensor) const;
  // Reachable, and float32, float16 or bfloat16.
  void floats(const char* name, const Tensor& tensor) const;
  void writable(const char* name, const Tensor& tensor) const;
  // [(batch,) tokens, heads, dim]. With `any_group`, any multiple of `heads` will do.
  void token_shape(const char* name, const Tensor& tensor, int layer, std::optional<int64_t> batch,
                   int64_t heads, int64_t dim, bool any_group = false) const;

  // These put a checked option into a job that already has its segments and query heads.
  void add_numbers(AttendJob& job, const AttendOptions& options) const;
  void add_sink_logits(AttendJob& job, const Tensor& logits) const;
  void add_mask(AttendJob& job, const Tensor& mask, bool batched) const;
};

// A tensor of shape [(batch,) tokens, heads, dim].
Rows as_rows(const Tensor& tensor);

}  // namespace kvx::core
