// Tensors on their way out through DLPack.
#pragma once

#include <type_traits>

#include "base/host_tensor.h"

namespace kvx {

// A DLManagedTensor or a DLManagedTensorVersioned that shares the tensor's owner.
template <class Managed>
Managed* export_managed(const Tensor& source, [[maybe_unused]] bool copied) {
  struct Exported {
    Managed managed;
    Tensor tensor;
  };
  auto* const loan = new Exported{{}, source};
  Tensor& tensor = loan->tensor;
  if (!has_buffer_handles(tensor.device)) {
    // Some consumers ignore byte_offset, and some refuse a null pointer even with no elements.
    alignas(64) static std::byte nothing[1];
    tensor.data = tensor.data                           ? tensor.bytes()
                  : tensor.device.device_type == kDLCPU ? nothing
                                                        : nullptr;
    tensor.byte_offset = 0;
  }
  Managed& managed = loan->managed;
  managed.dl_tensor = {tensor.data,
                       tensor.device,
                       tensor.ndim,
                       {tensor.dtype.code, tensor.dtype.bits, 1},
                       tensor.shape.data(),
                       tensor.strides.data(),
                       static_cast<uint64_t>(tensor.byte_offset)};
  managed.manager_ctx = loan;
  managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->manager_ctx); };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = (tensor.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                    (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
  }
  return &managed;
}

}  // namespace kvx
