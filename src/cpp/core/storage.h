#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "core/block_allocator.h"
#include "core/layout.h"
#include "core/manager.h"
#include "kvx/cache.h"

namespace kvx::core {

// Keeps a device's planes as large as the blocks in use need, and within the memory limit.
class Storage {
 public:
  Storage(const Layout& layout, const CacheOptions& options);

  KVCacheManager& manager() const { return *manager_; }
  BlockAllocator& blocks() { return blocks_; }

  // Makes sure that `count` blocks are free.
  void make_room(const char* operation, int64_t count);
  // For every layer: see KVCacheManager.
  void populate(int64_t first_block, int64_t count) noexcept;
  void move(std::span<const SlotMove> moves) noexcept;
  // Gives the pages of free blocks back to the system, once there are enough to matter.
  void trim() noexcept;
  void clear() noexcept;

  Buffers buffers(int layer) const;
  Stats stats() const;
  // Changes whenever a plane may have moved.
  uint64_t generation() const { return generation_; }

 private:
  void grow(int64_t blocks);
  [[noreturn]] void refuse(const char* operation, int64_t count) const;

  const Layout& layout_;
  const std::unique_ptr<KVCacheManager> manager_;
  const std::optional<int64_t> memory_limit_;
  BlockAllocator blocks_;
  int64_t block_bytes_ = 0;  // over all layers
  int64_t max_blocks_ = 0;
  uint64_t generation_ = 0;
};

}  // namespace kvx::core
