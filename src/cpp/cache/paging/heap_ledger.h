// Counting the heap memory that a cache's bookkeeping takes, so that its limit covers that too.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace kvx::core {

// What the system's allocator adds to an allocation, at most.
inline constexpr int64_t kAllocationBytes = 32;

class HeapLedger {
 public:
  int64_t live_bytes() const { return *live_bytes_; }
  void add(int64_t bytes) noexcept { *live_bytes_ += bytes; }

  // Counts the temporary memory that calls have freed, which the allocator may have kept.
  int64_t freed_bytes() const { return freed_bytes_; }
  void note_freed(int64_t bytes) noexcept { freed_bytes_ += bytes; }
  void note_returned() noexcept { freed_bytes_ = 0; }

  // Frees a list that is kept between calls, if one call has made it far larger than a step needs.
  template <class Entry>
  void free_if_large(std::vector<Entry>& list) noexcept {
    constexpr int64_t kMostKeptBytes = 256 << 10;
    const int64_t bytes = list.capacity() * sizeof(Entry);
    if (bytes <= kMostKeptBytes) return;
    list = std::vector<Entry>();
    note_freed(bytes);
  }

 private:
  friend class HeapCharge;
  // A sequence's memory goes without the cache's lock, and may outlast the cache's parts.
  using Counter = std::shared_ptr<std::atomic<int64_t>>;

  const Counter live_bytes_ = std::make_shared<std::atomic<int64_t>>(0);
  int64_t freed_bytes_ = 0;
};

// Its owner's entry in a ledger. A copy of the owner counts once more.
class HeapCharge {
 public:
  HeapCharge() = default;
  HeapCharge(const HeapCharge& other) : counter_(other.counter_), bytes_(other.bytes_) {
    if (counter_) *counter_ += bytes_;
  }
  HeapCharge(HeapCharge&& other) noexcept { swap(other); }
  HeapCharge& operator=(HeapCharge other) noexcept {
    swap(other);
    return *this;
  }
  ~HeapCharge() {
    if (counter_) *counter_ -= bytes_;
  }

  void set(HeapLedger& ledger, int64_t bytes) noexcept {
    if (bytes == bytes_) return;
    ledger.add(bytes - bytes_);
    counter_ = ledger.live_bytes_;
    bytes_ = bytes;
  }

 private:
  void swap(HeapCharge& other) noexcept {
    std::swap(counter_, other.counter_);
    std::swap(bytes_, other.bytes_);
  }

  HeapLedger::Counter counter_;
  int64_t bytes_ = 0;
};

}  // namespace kvx::core
