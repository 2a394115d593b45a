#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/devices.h"
#include "backend/layout.h"
#include "cache/paging/block_allocator.h"
#include "kvx/cache.h"

namespace kvx::core {

// Keeps a device's planes as large as the blocks in use need, and within the memory limit: first
// by evicting, then by moving whole layers to files. Each group of layers has its own blocks.
class Storage {
 public:
  // evict() frees some blocks that are only kept in case, or returns false.
  Storage(const Layout& layout, const CacheOptions& options, std::function<bool()> evict);

  Device& device() const { return device_; }
  KVCacheManager& manager() const { return *manager_; }
  BlockAllocator& blocks(int group) { return blocks_[group]; }

  // Makes sure that each group can use this many more blocks. A count may be negative.
  void make_room(const char* operation, std::span<const int64_t> counts);
  // Its first step. False if it ran out of blocks to evict, and more would help.
  bool evict_for(std::span<const int64_t> counts);
  // For each of the group's layers: see KVCacheManager.
  void populate(int group, int64_t first_block, int64_t count) noexcept;
  void move(int group, std::span<const SlotMove> moves) noexcept;
  // Gives the pages of free blocks back to the system, once there are enough to matter.
  void trim() noexcept;
  // Gives back all that no block uses. With `spill`, all layers then go to the spill_dir.
  // Returns the fall in resident bytes.
  int64_t release(bool spill);
  bool can_spill() const { return spill_dir_.has_value(); }
  void clear() noexcept;

  // Throws in a process that inherited spilled planes, as it shares their files with its parent.
  void check_process() const;

  Buffers buffers(int layer) const;
  // A copy of a caller's tensor if that, being from `buffers` or `view`, overlaps the layer's
  // planes.
  std::optional<Tensor> copy_if_in_planes(int layer, const Tensor& tensor) const;
  Stats stats() const;
  // Changes whenever a plane may have moved.
  uint64_t generation() const { return generation_; }

 private:
  int groups() const { return static_cast<int>(blocks_.size()); }
  int64_t block_bytes(int group) const { return layout_.groups[group].block_bytes; }
  bool has_spilled() const { return spills_ > 0; }
  // The bytes in memory once the groups use this many more blocks.
  double memory_with(std::span<const int64_t> counts) const;
  bool must_grow(std::span<const int64_t> counts) const;
  void discard_idle() noexcept;
  void spill_next_layer();
  void grow(int group, int64_t needed);
  void resize(int group, int64_t blocks);
  // Runs `action`, and gives its errors the operation's name and the type CacheFullError.
  template <class Action>
  void naming_errors(const char* operation, const Action& action);
  [[noreturn]] void refuse(const char* operation, std::span<const int64_t> counts) const;

  const Layout& layout_;
  Device& device_;
  const std::unique_ptr<KVCacheManager> manager_;
  const std::function<bool()> evict_;
  const std::optional<int64_t> memory_limit_;
  const std::optional<std::string> spill_dir_;  // empty for the host's memory
  const int64_t room_;                          // that limit, or the device's size if that is less
  const int64_t comfort_;                       // past this, it evicts and spills
  std::vector<BlockAllocator> blocks_;
  int spills_ = 0;
  std::vector<int64_t> spilled_by_block_;  // bytes, for each group
  int64_t forks_at_spill_ = 0;
  uint64_t generation_ = 0;
};

}  // namespace kvx::core
