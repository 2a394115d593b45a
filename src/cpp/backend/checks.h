// Checks of a caller's tensors, and their translation for the kernels.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "backend/jobs.h"
#include "kvx/tensor.h"

namespace kvx {

// Each check throws an error that starts with the operation and names the tensor.
struct Checks {
  const char* operation;
  DLDevice device;

  // On that device, or on the host.
  void reachable(const char* name, const Tensor& tensor) const;
  // On that device itself.
  void resident(const char* name, const Tensor& tensor) const;
  // Reachable, and float32, float16 or bfloat16.
  void floats(const char* name, const Tensor& tensor) const;
  // The same, or float64.
  void numbers(const char* name, const Tensor& tensor) const;
  void writable(const char* name, const Tensor& tensor) const;
  // [(batch,) tokens, heads, dim]. With `any_group`, any multiple of `heads` will do. A caller's
  // own pools are layer -1.
  void token_shape(const char* name, const Tensor& tensor, int layer, std::optional<int64_t> batch,
                   int64_t heads, int64_t dim, bool any_group = false) const;

  // [start, stop) of the `held` tokens or blocks of a layer.
  void range(int64_t start, int64_t stop, int layer, int64_t held, const char* unit) const;
  // Of exactly the shape of `wanted`.
  void same_shape(const char* name, const Tensor& tensor, const Tensor& wanted) const;
  // Reachable, and int32 or int64.
  void integers(const char* name, const Tensor& tensor) const;
  // The elements of an int32 or int64 host tensor, in row-major order.
  void append_integers(const char* name, const Tensor& tensor, std::vector<int64_t>& values) const;
};

// Size and byte stride of an axis counted from the end. Absent and single ones broadcast.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

inline Axis axis_from_end(const Tensor& tensor, int place) {
  const int axis = tensor.ndim - place;
  if (axis < 0 || tensor.shape[axis] == 1) return {};
  return {tensor.shape[axis], tensor.strides[axis] * tensor.dtype.bytes()};
}

inline int64_t load_integer(const std::byte* at, DType dtype) {
  int64_t wide;
  int32_t narrow;
  return dtype == kInt64 ? (std::memcpy(&wide, at, 8), wide)
                         : (std::memcpy(&narrow, at, 4), narrow);
}

TensorRows as_rows(const Tensor& tensor, Axis batch, Axis token, Axis head, Axis dim);
// A tensor of shape [(batch,) tokens, heads, dim].
TensorRows as_rows(const Tensor& tensor);
// One of shape [(batch, tokens,) heads].
TensorRows as_head_numbers(const Tensor& tensor);
// The way back. An axis that repeats one element has size 1.
Tensor as_tensor(const TensorRows& rows);

}  // namespace kvx
