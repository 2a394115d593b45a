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
#include "cache/centring/frames.h"
#include "cache/paging/block_allocator.h"
#include "cache/paging/heap_ledger.h"
#include "kvx/cache.h"

namespace kvx::core {

// A holder of blocks that keeps them only in case they are wanted again.
class Evictor {
 public:
  virtual int64_t held_blocks() const = 0;
  // The bytes of the callers' states that it keeps, which count against the limit as blocks do.
  virtual int64_t state_bytes() const = 0;
  // Frees some blocks that nothing else holds, or a state. Returns false if there are none.
  virtual bool evict() noexcept = 0;
  // `released` is sorted, and names a block once for each holder that is about to release it. This
  // lets go of those blocks that it would then hold alone.
  virtual void evict_with_others(int layer_group, std::span<const int64_t> released) noexcept = 0;

 protected:
  ~Evictor() = default;
};

// The bytes that a Storage takes in memory, apart from the stranded ones that a Compactor counts.
struct MemoryUse {
  int64_t used = 0;  // by blocks, and by the evictor's states
  int64_t idle = 0;
  int64_t bookkeeping = 0;   // of the used blocks, and of their holders
  int64_t free_entries = 0;  // the bookkeeping of free blocks
  int64_t workspace = 0;
  int64_t freed_heap = 0;  // see HeapLedger::freed_bytes

  int64_t needed() const { return used + bookkeeping + workspace; }
  int64_t on_heap() const { return bookkeeping + free_entries + workspace; }
  MemoryUse& operator+=(const MemoryUse& other);
};

// Keeps a device's planes as large as the blocks in use need, and within the memory limit: first
// by evicting, then by spilling whole layers. Each layer group has blocks of its own.
class Storage {
 public:
  // A Storage of exact copies gets the manager of the `main` one.
  Storage(const Layout& layout, const CacheOptions& options, KVCacheManager* main = nullptr);

  const Layout& layout() const { return layout_; }
  Device& device() const { return device_; }
  KVCacheManager& manager() const { return *manager_; }
  BlockAllocator& blocks(int layer_group) { return blocks_[layer_group]; }
  const BlockAllocator& blocks(int layer_group) const { return blocks_[layer_group]; }
  HeapLedger& heap() { return heap_; }
  std::optional<int64_t> memory_limit() const { return memory_limit_; }
  Evictor* evictor() const { return evictor_; }
  void set_evictor(Evictor* evictor) { evictor_ = evictor; }

  // Makes sure that each layer group can use this many more blocks. A count may be negative.
  void make_room(const char* operation, std::span<const int64_t> counts);
  // Records that Cache::reserve has made room for `count` more blocks in each layer group. The
  // spill files do not shrink below that room until `release_unused` or `clear`.
  void promise(int64_t count) noexcept;
  int64_t promised_blocks(int layer_group) const { return promised_blocks_[layer_group]; }
  // Evicts until `counts` more blocks fit, which is make_room's first step. Returns false if they
  // still do not fit, and evicting more would have helped.
  bool evict_for(std::span<const int64_t> counts);
  // Whether a state of that size is worth the room that it takes from blocks.
  bool can_keep_state(int64_t bytes) const { return bytes <= soft_limit_ / 2; }
  // Evicts as make_room would, and says whether that would then succeed with no spill, and with
  // no growth that had better be waited for.
  bool has_room_for(std::span<const int64_t> counts);
  // Notes how much bookkeeping a call has left, as not all of that comes back once it is freed.
  // `other_bytes` are the small lists that the sequences have for another Storage.
  void settle_bookkeeping(int64_t other_bytes) noexcept;
  // These two do what KVCacheManager's do, in each of a layer group's layers. Moves that do not go
  // from the start of a block to that of another are of one sequence, and need its frames.
  void populate(int layer_group, int64_t first_block, int64_t count) noexcept;
  void move(int layer_group, std::span<const SlotMove> moves,
            const Frames* frames = nullptr) noexcept;

  // Gives the pages of free blocks back to the system. `trim` waits until they are enough to
  // matter.
  void discard_idle() noexcept;
  void trim() noexcept;
  // Gives back all that no block uses and that needs no block to move.
  void release_unused() noexcept;
  // Makes the moves in a layer group, whose blocks are then as `blocks` says. Its planes shrink
  // as by fit_planes.
  void rearrange(int layer_group, std::span<const SlotMove> moves, BlockAllocator blocks) noexcept;
  // Cuts a layer group's planes down to its capacity, if free blocks cost anything. A plane cannot
  // shrink while it is exported, so `rearrange` may have left it longer.
  void fit_planes(int layer_group) noexcept;
  void clear() noexcept;

  bool can_spill() const { return spill_dir_.has_value(); }
  bool has_spilled() const { return spills_ > 0; }
  void spill_all(const char* operation);
  // Spills one more layer. Returns false if there is none, no place for it, or no room there.
  bool try_to_spill() noexcept;
  bool is_in_memory(int layer, int plane) const;
  // The bytes that even a free block takes: on the disk, and on some devices in memory too.
  int64_t free_block_bytes(int layer_group) const {
    return manager_->pays_for_free_blocks() ? block_bytes(layer_group)
                                            : spilled_block_bytes_[layer_group];
  }
  int64_t block_bytes_in_memory(int layer_group) const {
    return block_bytes(layer_group) - spilled_block_bytes_[layer_group];
  }

  // Whether this process inherited spilled planes, and so shares their files with its parent.
  bool is_inherited() const { return has_spilled() && spilling_process_.is_in_child(); }
  // Throws if it did.
  void check_process() const;

  Buffers buffers(int layer) const;
  // Returns `buffers` for a caller who may read any block. No block of the layer's group is moved
  // for compaction while the result lives.
  Buffers lend_planes(int layer);
  bool has_lent_planes(int layer_group) const { return !loans_[layer_group].expired(); }
  // A caller may store a tensor that came from `buffers` or `view`. If the tensor overlaps the
  // layer's planes, this returns a copy that the store cannot overwrite.
  std::optional<Tensor> copy_if_in_planes(int layer, const Tensor& tensor) const;
  Stats stats() const;
  std::optional<int64_t> available_tokens() const;
  MemoryUse memory_use() const;
  // Changes whenever a plane or a block may have moved.
  uint64_t generation() const { return generation_; }

 private:
  int layer_groups() const { return static_cast<int>(blocks_.size()); }
  int64_t block_bytes(int layer_group) const {
    return layout_.layer_groups[layer_group].block_bytes;
  }
  bool has_more_to_spill() const { return can_spill() && spills_ < 2 * std::ssize(layout_.layers); }
  bool evict() { return evictor_ && evictor_->evict(); }
  int64_t state_bytes() const { return evictor_ ? evictor_->state_bytes() : 0; }
  double bytes_of(std::span<const int64_t> counts) const;
  int64_t available_bytes() const;
  CacheFullError shortage(const std::string& message, std::span<const int64_t> counts) const;
  int64_t bookkeeping_bytes() const;
  double memory_with(std::span<const int64_t> counts) const;
  bool lacks_blocks(int layer_group, int64_t count) const;
  void grow_or_evict(const char* operation, int layer_group, int64_t count);
  void grow(int layer_group, int64_t needed);
  void resize(int layer_group, int64_t blocks);
  void reserve_addresses(int layer) const;
  void move_layers(std::span<const int> layers, std::span<const SlotMove> moves,
                   const Frames* frames) noexcept;
  void spill_next_layer();
  void discard(int layer, int64_t first_block, int64_t count) noexcept;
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
  HeapLedger heap_;
  int64_t settled_bookkeeping_ = 0;
  int64_t settled_other_bytes_ = 0;
  int spills_ = 0;
  // These three have an entry for each layer group.
  std::vector<int64_t> spilled_block_bytes_;
  std::vector<int64_t> promised_blocks_;
  std::vector<std::weak_ptr<const void>> loans_;  // each lives as long as any lent plane
  ForkDetector spilling_process_;
  uint64_t generation_ = 0;
};

}  // namespace kvx::core
