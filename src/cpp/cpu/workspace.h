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
  // The same for a need that grows with a sequence. It takes more, so that it seldom allocates.
  void reserve_for_growth(int64_t floats) {
    if (floats > capacity_) reserve(floats + floats / 4);
  }
  float* data() const { return static_cast<float*>(memory_.get()); }
  int64_t bytes() const { return capacity_ * sizeof(float); }

 private:
  std::shared_ptr<void> memory_;
  int64_t capacity_ = 0;
};

// Hands out aligned pieces of scratch memory. Without memory, it only counts.
class Arena {
 public:
  explicit Arena(float* memory) : memory_(memory) {}

  template <class Item = float>
  Item* take(int64_t count) {
    float* const piece = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count * sizeof(Item), 64) / sizeof(float);
    return reinterpret_cast<Item*>(piece);
  }
  int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

}  // namespace kvx::cpu
