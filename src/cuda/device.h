// All that the rest of kvx sees of the CUDA back end.
#pragma once

#include <string>

#include "backend/device.h"

namespace kvx::cuda {

// Those that the driver sees, usable or not.
int gpu_count();
// Why kvx cannot use that GPU, or nothing. This makes no context.
std::string why_unusable(int index);
// The GPU must be usable.
StreamedDevice& device(int index);

}  // namespace kvx::cuda
