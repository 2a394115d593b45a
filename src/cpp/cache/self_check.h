#pragma once

#include <string>

namespace kvx::core {

// Runs a small case through every kind of kernel, there and on the CPU. Throws DeviceError if the
// two disagree.
void check_against_cpu(const std::string& device);

}  // namespace kvx::core
