#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "backend/layout.h"
#include "base/fork_safe_mutex.h"
#include "cache/paging/block_allocator.h"
#include "kvx/cache.h"

namespace kvx::core {

// A holder of blocks that keeps them only in case they are wanted again.
class Evictor {
 public:
  virtual int64_t held_blocks() const = 0;
  // Frees some blocks that nothing else holds. Returns false if there are none.
  virtual bool evict() noexcept = 0;
  // `released` is sorted, and names a block once for each holder that is about to release it. This
  // lets go of those blocks that it would then hold alone.
  virtual void evict_with_others(int layer_group, std::span<const int64_t> released) noexcept = 0;

 protected:
  ~Evictor() = default;
};

// Keeps a device's planes as large as the blocks in use need, and within the memory limit: first
// by evicting, then by spilling whole layers. Each layer group has blocks of its own.
class Storage {
 public:
  Storage(const Layout& layout, const CacheOptions& options);

  const Layout& layout() const { return layout_; }
  Device& device() const { return device_; }
  KVCacheManager& manager() const { return *manager_; }
  BlockAllocator& blocks(int layer_group) { return blocks_[layer_group]; }
  Evictor* evictor() const { return evictor_; }
  void set_evictor(Evictor* evictor) { evictor_ = evictor; }

  // Makes sure that each layer group can use this many more blocks. A count may be negative.
  void make_room(const char* operation, std::span<const int64_t> counts);
  // Takes the first step of that. Returns false if more to evict would help, and there is none.
  bool evict_for(std::span<const int64_t> counts);
  // These two do what KVCacheManager's do, in each of a layer group's layers.
  void populate(int layer_group, int64_t first_block, int64_t count) noexcept;
  void move(int layer_group, std::span<const SlotMove> moves) noexcept;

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
  // A caller may store a tensor that came from `buffers` or `view`. If the tensor overlaps the
  // layer's planes, this returns a copy that the store cannot overwrite.
  std::optional<Tensor> copy_if_in_planes(int layer, const Tensor& tensor) const;
  Stats stats() const;
  // Changes whenever a plane may have moved.
  uint64_t generation() const { return generation_; }

 private:
  int layer_groups() const { return static_cast<int>(blocks_.size()); }
  int64_t block_bytes(int layer_group) const {
    return layout_.layer_groups[layer_group].block_bytes;
  }
  bool has_spilled() const { return spills_ > 0; }
  bool evict() { return evictor_ && evictor_->evict(); }
  double bytes_of(std::span<const int64_t> counts) const;
  double memory_with(std::span<const int64_t> counts) const;
  bool lacks_blocks(int layer_group, int64_t count) const;
  void grow_or_evict(const char* operation, int layer_group, int64_t count);
  void grow(int layer_group, int64_t needed);
  void resize(int layer_group, int64_t blocks);
  void spill_next_layer();
  void discard_idle() noexcept;
  template <class Action>
  void with_named_errors(const char* operation, const Action& action);
  [[noreturn]] void refuse(const char* operation, std::span<const int64_t> counts) const;

  const Layout& layout_;
  Device& device_;
  const std::unique_ptr<KVCacheManager> manager_;
  Evictor* evictor_ = nullptr;
  const std::optional<int64_t> memory_limit_;
  const std::optional<std::string> spill_dir_;  // empty for the host's memory
  const int64_t hard_limit_;  // memory_limit, or the device's size if that is less
  const int64_t soft_limit_;  // past this, blocks are evicted and layers spill
  std::vector<BlockAllocator> blocks_;
  int spills_ = 0;
  std::vector<int64_t> spilled_block_bytes_;  // for each layer group
  ForkDetector spilling_process_;
  uint64_t generation_ = 0;
};

}  // namespace kvx::core
