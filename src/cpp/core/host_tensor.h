// Tensors in host memory.
#pragma once

#include "kvx/tensor.h"

namespace kvx {

// Fresh row-major memory with the shape and dtype of `like`.
Tensor allocate_host(const Tensor& like);
// The two have one shape and dtype, and do not overlap.
void copy_host(const Tensor& to, const Tensor& from);
Tensor clone_host(const Tensor& tensor);
// Whether the two tensors' address ranges meet.
bool may_overlap(const Tensor& a, const Tensor& b);
bool may_overlap(const Tensor& tensor, const void* start, size_t bytes);

}  // namespace kvx
