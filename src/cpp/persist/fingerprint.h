#pragma once

#include <cstdint>

#include "kvx/tensor.h"

namespace kvx::persist {

// A checksum of a host tensor. Floats count by their value as float32, so that a model's
// weights have one fingerprint in any type that holds them exactly.
uint64_t fingerprint(const Tensor& tensor);

}  // namespace kvx::persist
