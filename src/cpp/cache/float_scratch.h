#pragma once

#include <cstdint>

#include "backend/device.h"

namespace kvx::core {

// Float32 memory for a step's partial results. It is kept between steps unless it is large, so that
// a steady step allocates nothing.
class FloatScratch {
 public:
  static constexpr int64_t kMostKeptFloats = 1 << 18;

  // Returns a 1-D tensor with at least so many floats. The device must be the same in every call.
  const Tensor& reserve(Device& device, int64_t floats) {
    if (!floats_.data || floats_.size() < floats) {
      floats_ = device.allocate({nullptr, kFloat32, {floats}});
    }
    return floats_;
  }
  // Drops the memory if it is too large to keep for the next step, and returns whether it was.
  bool release_if_large() noexcept {
    if (!floats_.data || floats_.size() <= kMostKeptFloats) return false;
    release();
    return true;
  }
  void release() noexcept { floats_ = {}; }

 private:
  Tensor floats_;
};

}  // namespace kvx::core
