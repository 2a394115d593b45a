// Converting between a caller's tensors and the TensorRows that kernels take.
#pragma once

#include <cstdint>

#include "backend/jobs.h"
#include "kvx/tensor.h"

namespace kvx {

// The size of an axis, and its stride in bytes. The default is an axis that broadcasts.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

// The last axis has place 1. An axis that the tensor lacks, or that has size 1, broadcasts.
inline Axis axis_from_end(const Tensor& tensor, int place) {
  const int axis = tensor.ndim - place;
  if (axis < 0 || tensor.shape[axis] == 1) return {};
  return {.size = tensor.shape[axis], .stride = tensor.strides[axis] * tensor.dtype.bytes()};
}

// Converts a tensor whose axes the caller names.
TensorRows as_rows(const Tensor& tensor, Axis batch, Axis token, Axis head, Axis dim);
// Converts a tensor of shape [(batch,) tokens, heads, dim].
TensorRows as_rows(const Tensor& tensor);
// Converts a tensor of shape [(batch, tokens,) heads], which has one number for each row.
TensorRows as_head_numbers(const Tensor& tensor);
// Converts back, to four axes and no owner. An axis that repeats one element gets size 1.
Tensor as_tensor(const TensorRows& rows);

}  // namespace kvx
