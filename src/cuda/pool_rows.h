// Describing a caller's tensors, of any type and strides, to the kernels that copy whole rows.
#pragma once

#include <array>

#include "cuda/kernels/arguments.h"
#include "kvx/tensor.h"

namespace kvx::cuda {

// A tensor whose first `row_axes` axes, one or two, number its rows.
struct NumberedRows {
  const Tensor& tensor;
  int row_axes;
};

// Describes two tensors whose rows have the same shape and type. Both are cut into the same units,
// which are as wide as their alignment allows. Throws if the rows are too scattered.
std::array<RowsArgument, 2> describe_row_pair(NumberedRows first, NumberedRows second);

}  // namespace kvx::cuda
