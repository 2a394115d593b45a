// Tensors in Metal buffers: `data` is the buffer's handle, and `byte_offset` counts from its start.
#pragma once

#include <optional>

#include "kvx/tensor.h"
#include "metal/gpu.h"

namespace kvx::metal {

inline constexpr DLDevice kDevice{kDLMetal, 0};

// Returns a shared buffer of that size. It is an earlier one, if nothing uses that any more.
Object reusable_buffer(int64_t bytes);
// Drops the buffers that wait to be reused.
void drop_reusable_buffers() noexcept;
// Returns row-major memory in such a buffer, with the shape and dtype of `like`.
Tensor allocate(const Tensor& like);
// Returns all of a buffer as bytes.
Tensor tensor_of(Object buffer);
// Throws unless every element lies within the buffer, at a multiple of its size.
void check_within_buffer(const Tensor& tensor);
// Returns the same memory as a host tensor, or nothing if the buffer is private.
std::optional<Tensor> host_view(const Tensor& tensor);
// Waits for a read-only host copy, with the same strides, of a tensor in any buffer.
Tensor download(const Tensor& tensor);
// Returns a host tensor as it is, and a Metal one as its view, or else as its download.
Tensor readable_on_host(const Tensor& tensor);

}  // namespace kvx::metal
