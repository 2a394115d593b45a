// Scratch memory that the CPU's kernels keep between calls.
#pragma once

#include <cstdint>
#include <memory>

#include "base/arithmetic.h"

namespace kvx::cpu {

// An array of floats that is aligned to a cache line. It only grows, and then loses its contents.
class Workspace {
 public:
  void reserve(int64_t floats) {
    if (floats <= capacity_) return;
    lines_.reset(new CacheLine[ceil_div(floats, kFloatsPerLine)]);
    capacity_ = floats;
  }
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  static constexpr int kFloatsPerLine = 16;
  struct alignas(64) CacheLine {
    float floats[kFloatsPerLine];
  };

  std::unique_ptr<CacheLine[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace kvx::cpu
