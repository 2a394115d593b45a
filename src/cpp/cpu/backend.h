// All that the rest of kvx sees of the CPU back end. See kvx::Backend.
#pragma once

#include <string>

#include "backend/device.h"

namespace kvx::cpu {

int count_devices();
std::string why_unusable(int index);
Device& open_device(int index);

}  // namespace kvx::cpu
