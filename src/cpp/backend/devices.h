// What the core needs of all back ends. devices.cpp, the only file that knows them, defines it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "backend/manager.h"

namespace kvx {

// Throws for a name that is unknown, or a device that is absent.
DLDevice parse_device(std::string_view name);
// What its maker calls it.
std::string hardware_name(DLDevice device);
std::unique_ptr<KVCacheManager> make_manager(DLDevice device);

// Whether this build can use tensors on that device, here.
bool is_available(DLDevice device);
void check_available(DLDevice device);
// The same memory as a host tensor, where the host can address it.
std::optional<Tensor> host_view(const Tensor& tensor);
// That view, or else a copy.
Tensor to_host(const Tensor& tensor);
// A writable, row-major copy.
Tensor copy_to(const Tensor& tensor, DLDevice device);
// The tensor itself if it is there, a view if it can be, or else a copy.
Tensor to_device(const Tensor& tensor, DLDevice device);

}  // namespace kvx
