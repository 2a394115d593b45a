// Finding a device, and moving tensors between devices.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "backend/device.h"
#include "base/host_tensor.h"

namespace kvx {

// Throws for a name that is unknown, or for a device that cannot be used here.
DLDevice parse_device(std::string_view name);
// The name that users write, such as "cuda:0".
std::string device_text(DLDevice device);
// Drops the index of a device that a machine has only one of: frameworks number those freely.
DLDevice canonical(DLDevice device);

inline bool same_device(DLDevice a, DLDevice b) {
  if (a.device_type != b.device_type) return false;
  return a.device_id == b.device_id || canonical(a).device_id == canonical(b).device_id;
}

// Whether kvx knows that kind of device, even if this build leaves it out.
bool has_backend(DLDevice device);
// Whether this build can use that device here. These two open no device.
bool is_available(DLDevice device);
void check_available(DLDevice device);
// Returns null for a device that is not available.
Device* find_device(DLDevice device);
// Throws DeviceError for such a device.
Device& get_device(DLDevice device);
// Returns null for a device that has no streams, or is not available.
Streams* find_streams(DLDevice device);
// Throws DeviceError for such a device.
Streams& get_streams(DLDevice device);

// Returns fresh row-major memory with the shape, dtype and device of `like`.
Tensor allocate_like(const Tensor& like);
// Returns the same memory as a host tensor, or nothing if the host cannot address it.
std::optional<Tensor> host_view(const Tensor& tensor);
// Returns that view, or else a copy.
Tensor to_host(const Tensor& tensor);
// Returns to_host(tensor) if its device shares the host's memory, and else the tensor itself.
Tensor to_host_if_shared(Tensor tensor);
// Whether it is a GPU that computes in the host's memory. Such a one obeys NoWait.
bool is_shared_gpu(DLDevice device);
// Whether there are any, and all are on such a GPU.
bool are_on_shared_gpu(std::span<const Tensor> tensors);
// Returns a writable, row-major copy.
Tensor copy_to(const Tensor& tensor, DLDevice device);
// Returns the tensor itself if it is on that device, a view if it can be one, or else a copy.
Tensor to_device(const Tensor& tensor, DLDevice device);

}  // namespace kvx
