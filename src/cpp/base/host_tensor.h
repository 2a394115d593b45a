// The memory of tensors: where it lies and, on the host, making and copying it.
#pragma once

#include <utility>

#include "kvx/tensor.h"

namespace kvx {

inline constexpr DLDevice kHost{kDLCPU, 0};

inline bool is_host(DLDevice device) { return device.device_type == kDLCPU; }

// Whether DLPack says that a tensor's `data` names a buffer on that device, and is no address.
inline bool has_buffer_handles(DLDevice device) {
  const DLDeviceType type = device.device_type;
  return type == kDLMetal || type == kDLOpenCL || type == kDLVulkan || type == kDLWebGPU;
}

// Returns the bytes [low, high), counted from `data`, that a tensor with elements covers.
std::pair<int64_t, int64_t> byte_range(const Tensor& tensor);
// Returns a row-major tensor with the shape and dtype of `like`, and no memory.
Tensor row_major_like(const Tensor& like);
// Throws std::bad_alloc for a size that no memory could have.
int64_t row_major_bytes(const Tensor& tensor);
bool is_row_major(const Tensor& tensor);

// Returns fresh row-major memory with the shape and dtype of `like`.
Tensor allocate_host(const Tensor& like);
// Both tensors must have the same shape and dtype, and must not overlap.
void copy_host(const Tensor& to, const Tensor& from);
// Returns a writable, row-major copy.
Tensor clone_host(const Tensor& tensor);
// Whether the two tensors' address ranges meet.
bool may_overlap(const Tensor& a, const Tensor& b);
bool may_overlap(const Tensor& tensor, const void* start, size_t bytes);

}  // namespace kvx
