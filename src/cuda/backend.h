// All that the rest of kvx sees of the CUDA back end. See kvx::Backend.
#pragma once

#include <string>

#include "backend/device.h"

namespace kvx::cuda {

int count_devices();
std::string why_unusable(int index);
Device& open_device(int index);

}  // namespace kvx::cuda
