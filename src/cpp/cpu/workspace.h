// Scratch memory that the CPU's kernels keep between calls.
#pragma once

#include <cstdint>
#include <memory>

#include "base/arithmetic.h"
#include "base/heap.h"

namespace kvx::cpu {

// An array of floats that is aligned to a cache line. It only grows, and then loses its contents.
class Workspace {
 public:
  void reserve(int64_t floats) {
    if (floats <= capacity_) return;
    memory_ = allocate_bytes(floats * sizeof(float));
    capacity_ = floats;
  }
  float* data() const { return static_cast<float*>(memory_.get()); }
  int64_t bytes() const { return capacity_ * sizeof(float); }

 private:
  std::shared_ptr<void> memory_;
  int64_t capacity_ = 0;
};

}  // namespace kvx::cpu
