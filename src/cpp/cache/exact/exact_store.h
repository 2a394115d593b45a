// The unquantized copies of a sequence's first and latest tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/layout.h"
#include "cache/paging/storage.h"

namespace kvx::core {

// One layer of one sequence: the slots of the tokens [0, head), then of those from `from` on.
struct ExactCopy {
  int64_t length() const { return from + std::ssize(slots) - head; }
  // Negative for a token without a copy.
  int32_t slot_of(int64_t index) const {
    return index < head ? slots[index] : index < from ? kNoBlock : slots[head + index - from];
  }

  std::vector<int32_t> slots;
  int64_t head = 0, from = 0;
  bool attended = false;  // since the latest append
};

// Each token has a block to itself, which is written once. So forks and edits only change tables.
// Layers of one shape share a pool, so a long prompt's copy takes the same memory layer after
// layer.
class ExactStore {
 public:
  ExactStore(const Layout& layout, const CacheOptions& options);

  // Its only layer is 0.
  Storage& storage(int layer) const { return pools_[pool_of_[layer]]->storage; }
  const LayerLayout& layout(int layer) const { return pools_[pool_of_[layer]]->layout.layers[0]; }

  void make_room(const char* operation, int layer, int64_t tokens);
  // Needs that room, and as much in `copy.slots`.
  void extend(int layer, ExactCopy& copy, int64_t tokens) noexcept;
  void share(int layer, std::span<const int32_t> slots) noexcept;
  void release(int layer, std::span<const int32_t> slots) noexcept;

  void truncate(int layer, ExactCopy& copy, int64_t length) noexcept;
  // Forgets the copies of the tokens [start, stop), and so of those that are then cut off.
  void forget(int layer, ExactCopy& copy, int64_t start, int64_t stop) noexcept;
  // Keeps only what the next query needs.
  void shorten(int layer, ExactCopy& copy) noexcept;
  // Of the tokens from `base` on, only `indices` stay.
  void select(int layer, ExactCopy& copy, int64_t base, std::span<const int64_t> indices) noexcept;

  void check_process() const;
  void trim() noexcept;
  // Returns the fall in resident bytes.
  int64_t release_memory(bool spill);
  void clear() noexcept;
  int64_t used_bytes() const;

 private:
  struct CopyStorage {
    explicit CopyStorage(const CacheOptions& options)
        : layout(options), storage(layout, options, [] { return false; }) {}
    Layout layout;
    Storage storage;
  };

  void erase(int layer, ExactCopy& copy, int64_t first_entry, int64_t count) noexcept;
  void grow_head(ExactCopy& copy) const noexcept;

  const ExactTokens wanted_;
  std::vector<std::unique_ptr<CopyStorage>> pools_;
  std::vector<int> pool_of_;
};

}  // namespace kvx::core
