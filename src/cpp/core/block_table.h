#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "core/block_allocator.h"
#include "kvx/tensor.h"

namespace kvx::core {

// A sequence's blocks in order. Unlike a vector, it leaves an exported array alive when it grows.
class BlockTable {
 public:
  int64_t size() const { return size_; }
  const int32_t* data() const { return entries_.get(); }
  int32_t& operator[](int64_t index) { return entries_[index]; }
  int32_t operator[](int64_t index) const { return entries_[index]; }
  int32_t last() const { return size_ ? entries_[size_ - 1] : kNoBlock; }

  void reserve(int64_t count) {
    if (count <= capacity_) return;
    const int64_t capacity = std::max({count, 2 * capacity_, int64_t{8}});
    std::shared_ptr<int32_t[]> entries(new int32_t[capacity]);
    std::copy_n(entries_.get(), size_, entries.get());
    entries_ = std::move(entries);
    capacity_ = capacity;
  }
  // Needs reserved room.
  void push(int32_t block) noexcept { entries_[size_++] = block; }
  int32_t pop() noexcept { return entries_[--size_]; }

  // The entries, without a copy.
  Tensor share() {
    reserve(1);
    Tensor tensor(entries_.get(), kInt32, {size_});
    tensor.read_only = true;
    tensor.owner = entries_;
    return tensor;
  }

 private:
  std::shared_ptr<int32_t[]> entries_;
  int64_t size_ = 0;
  int64_t capacity_ = 0;
};

}  // namespace kvx::core
