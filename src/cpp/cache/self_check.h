#pragma once

#include "kvx/tensor.h"

namespace kvx::core {

// Runs a small case through every kind of kernel, on that device and on the host, the first time
// that it is asked to. Throws DeviceError if the two disagree.
void check_once_against_host(DLDevice device);

}  // namespace kvx::core
