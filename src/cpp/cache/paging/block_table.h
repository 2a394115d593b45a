#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "cache/paging/block_allocator.h"
#include "kvx/tensor.h"

namespace kvx::core {

// A sequence's blocks in order, less a gap that a window has freed. Unlike a vector, it leaves an
// exported array alive when it grows.
class BlockTable {
 public:
  int64_t size() const { return size_; }
  int64_t gap() const { return gap_; }  // in blocks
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

  // Widens the gap, which starts at `index`, over the next `count` entries.
  void drop(int64_t index, int64_t count) noexcept {
    std::copy(&entries_[0] + index + count, &entries_[0] + size_, &entries_[0] + index);
    size_ -= count;
    gap_ += count;
  }
  // Opens a gap after the entries so far.
  void skip(int64_t count) noexcept { gap_ = count; }
  // The entries after the gap now follow those before it.
  void close_gap() noexcept { gap_ = 0; }

  // With room for one more block.
  BlockTable clone() const {
    BlockTable copy;
    copy.reserve(size_ + 1);
    std::copy_n(entries_.get(), size_, copy.entries_.get());
    copy.size_ = size_;
    copy.gap_ = gap_;
    return copy;
  }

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
  int64_t gap_ = 0;
};

}  // namespace kvx::core
