// Tensors in Metal buffers: `data` is the buffer's handle, and `byte_offset` counts from its start.
#pragma once

#include <optional>

#include "kvx/tensor.h"
#include "metal/gpu.h"

namespace kvx::metal {

inline constexpr DLDevice kDevice{kDLMetal, 0};

// Fresh row-major memory in a shared buffer, with the shape and dtype of `like`.
Tensor allocate(const Tensor& like);
// Throws unless every element lies within the buffer, at a multiple of its size.
void check_within_buffer(const Tensor& tensor);
// The same memory as a host tensor, unless the buffer is private.
std::optional<Tensor> host_view(const Tensor& tensor);
// A read-only host copy of a tensor in any buffer.
Tensor download(const Tensor& tensor);
// A host tensor itself, or the view of a Metal one, or else such a copy.
Tensor readable_on_host(const Tensor& tensor);

}  // namespace kvx::metal
