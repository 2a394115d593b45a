#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <span>

#include "cache/paging/block_allocator.h"
#include "kvx/tensor.h"

namespace kvx::core {

// A sequence's blocks in order, less a gap that a window has freed. Unlike a vector, it leaves an
// exported array alive when it grows.
class BlockTable {
 public:
  BlockTable() = default;
  // The copy has room for one more block, as a fork's next step will want it.
  BlockTable(const BlockTable& other) {
    reserve(other.size_ + 1);
    std::copy_n(other.data(), other.size_, entries_.get());
    size_ = other.size_;
    gap_ = other.gap_;
  }
  BlockTable(BlockTable&&) noexcept = default;
  BlockTable& operator=(BlockTable&&) noexcept = default;

  int64_t size() const { return size_; }
  int64_t gap() const { return gap_; }  // in blocks
  const int32_t* data() const { return entries_.get(); }
  std::span<int32_t> entries() { return {entries_.get(), static_cast<size_t>(size_)}; }
  int32_t& operator[](int64_t entry) { return entries_[entry]; }
  int32_t operator[](int64_t entry) const { return entries_[entry]; }
  int32_t before(int64_t entry) const { return entry > 0 ? entries_[entry - 1] : kNoBlock; }
  int32_t last() const { return before(size_); }

  void reserve(int64_t count) {
    if (count <= capacity_) return;
    move_to_array(std::max({count, 2 * capacity_, int64_t{8}}));
  }
  // Gives up most of the room beyond `count` entries, if that is much and there is memory to do so.
  void shrink_towards(int64_t count) noexcept {
    count = std::max(count, size_);
    if (capacity_ <= 3 * count + 32) return;
    try {
      move_to_array(count + count / 2 + 8);
    } catch (const std::bad_alloc&) {
      // The table only stays larger than it has to be.
    }
  }
  // The table must have reserved room.
  void push(int32_t block) noexcept { entries_[size_++] = block; }
  int32_t pop() noexcept { return entries_[--size_]; }

  // Widens the gap, which lies before `entry`, over the next `count` entries.
  void widen_gap(int64_t entry, int64_t count) noexcept {
    int32_t* const entries = entries_.get();
    std::copy(entries + entry + count, entries + size_, entries + entry);
    size_ -= count;
    gap_ += count;
  }
  void set_gap(int64_t blocks) noexcept { gap_ = blocks; }

  // Exports the entries, read-only and without a copy.
  Tensor export_entries() {
    reserve(1);
    Tensor tensor(entries_.get(), kInt32, {size_});
    tensor.read_only = true;
    tensor.owner = entries_;
    return tensor;
  }

 private:
  void move_to_array(int64_t capacity) {
    std::shared_ptr<int32_t[]> entries(new int32_t[capacity]);
    std::copy_n(entries_.get(), size_, entries.get());
    entries_ = std::move(entries);
    capacity_ = capacity;
  }

  std::shared_ptr<int32_t[]> entries_;
  int64_t size_ = 0;
  int64_t capacity_ = 0;
  int64_t gap_ = 0;
};

}  // namespace kvx::core
