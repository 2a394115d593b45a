#include "backend/tensor_rows.h"

#include <algorithm>

namespace kvx {

TensorRows as_rows(const Tensor& tensor, Axis batch, Axis token, Axis head, Axis dim) {
  return {.data = tensor.data,
          .byte_offset = tensor.byte_offset,
          .dtype = tensor.dtype,
          .batch_stride = batch.stride,
          .token_stride = token.stride,
          .head_stride = head.stride,
          .dim_stride = dim.stride,
          .sizes = {batch.size, token.size, head.size, dim.size},
          .device = tensor.device};
}

TensorRows as_rows(const Tensor& tensor) {
  return as_rows(tensor, axis_from_end(tensor, 4), axis_from_end(tensor, 3),
                 axis_from_end(tensor, 2), axis_from_end(tensor, 1));
}

TensorRows as_head_numbers(const Tensor& tensor) {
  return as_rows(tensor, axis_from_end(tensor, 3), axis_from_end(tensor, 2),
                 axis_from_end(tensor, 1), {});
}

Tensor as_tensor(const TensorRows& rows) {
  const int64_t strides[] = {rows.batch_stride, rows.token_stride, rows.head_stride,
                             rows.dim_stride};
  Tensor tensor;
  tensor.data = rows.data;
  tensor.byte_offset = rows.byte_offset;
  tensor.device = rows.device;
  tensor.dtype = rows.dtype;
  tensor.ndim = 4;
  for (int axis = 0; axis < 4; ++axis) {
    const bool repeats = strides[axis] == 0;
    tensor.shape[axis] = repeats ? std::min<int64_t>(rows.sizes[axis], 1) : rows.sizes[axis];
    tensor.strides[axis] = strides[axis] / rows.dtype.bytes();
  }
  return tensor;
}

}  // namespace kvx
