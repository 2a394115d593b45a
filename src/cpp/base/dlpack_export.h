// Handing a tensor to another library through DLPack.
#pragma once

#include <type_traits>

#include "base/host_tensor.h"

namespace kvx {

// Returns a new DLManagedTensor or DLManagedTensorVersioned that shares the tensor's owner.
template <class Managed>
Managed* export_managed(const Tensor& source, [[maybe_unused]] bool copied) {
  struct Exported {
    Managed managed;
    Tensor tensor;
  };
  auto* const exported = new Exported{.managed = {}, .tensor = source};
  Tensor& tensor = exported->tensor;
  if (!has_buffer_handles(tensor.device)) {
    // Some consumers ignore byte_offset, and some refuse a null pointer even with no elements.
    alignas(64) static std::byte placeholder[1];
    if (tensor.data) {
      tensor.data = tensor.bytes();
    } else if (is_host(tensor.device)) {
      tensor.data = placeholder;
    }
    tensor.byte_offset = 0;
  }
  Managed& managed = exported->managed;
  managed.dl_tensor = {.data = tensor.data,
                       .device = tensor.device,
                       .ndim = tensor.ndim,
                       .dtype = {.code = tensor.dtype.code, .bits = tensor.dtype.bits, .lanes = 1},
                       .shape = tensor.shape.data(),
                       .strides = tensor.strides.data(),
                       .byte_offset = static_cast<uint64_t>(tensor.byte_offset)};
  managed.manager_ctx = exported;
  managed.deleter = [](Managed* self) { delete static_cast<Exported*>(self->manager_ctx); };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    if (tensor.read_only) managed.flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
    if (copied) managed.flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
  }
  return &managed;
}

}  // namespace kvx
