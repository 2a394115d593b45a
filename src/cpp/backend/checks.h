// Checks of the tensors that a caller passes.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "backend/tensor_rows.h"
#include "base/numbers.h"
#include "kvx/tensor.h"

namespace kvx {

// Each check throws an error that starts with the operation and names the tensor.
struct Checks {
  const char* operation;
  DLDevice device;

  // The tensor must be on `device`.
  void resident(const char* name, const Tensor& tensor) const;
  // The tensor must be on `device` or on the host.
  void reachable(const char* name, const Tensor& tensor) const;
  // The tensor must be reachable, and float32, float16 or bfloat16.
  void floats(const char* name, const Tensor& tensor) const;
  // The tensor must be reachable, and one of those three types or float64.
  void numbers(const char* name, const Tensor& tensor) const;
  // The tensor must be reachable, and int32 or int64.
  void integers(const char* name, const Tensor& tensor) const;
  // The tensor must not be read-only, and no two of its elements may share memory.
  void writable(const char* name, const Tensor& tensor) const;

  // The tensor must have the shape of `wanted`.
  void same_shape(const char* name, const Tensor& tensor, const Tensor& wanted) const;
  // The tensor must have the shape [(batch,) tokens, heads, dim]. Queries may have any multiple of
  // `heads`. The message names the layer, or for layer -1 a caller's pool.
  void token_shape(const char* name, const Tensor& tensor, int layer, std::optional<int64_t> batch,
                   int64_t heads, int64_t dim, bool is_query = false) const;
  // [start, stop) must lie within the `held` tokens or blocks of a layer, as `unit` calls them.
  void range(int64_t start, int64_t stop, int layer, int64_t held, const char* unit) const;

  // Checks an int32 or int64 host tensor, and appends its elements in row-major order.
  void append_integers(const char* name, const Tensor& tensor, std::vector<int64_t>& values) const;
};

}  // namespace kvx
