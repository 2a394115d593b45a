#pragma once

#include <cstdint>
#include <memory>

#include "backend/limits.h"

namespace kvx::cpu {

// Aligned floats that only grow, and lose their contents when they do.
class Workspace {
 public:
  void reserve(int64_t floats) {
    if (floats <= capacity_) return;
    lines_.reset(new Line[ceil_div(floats, 16)]);
    capacity_ = floats;
  }
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace kvx::cpu
