#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "cache/paging/storage.h"

namespace kvx::core {

// Slides the used blocks of a Storage together, to get back what the free ones between them take:
// their part of a spill file, and their *stranded* memory, which is in pages that they share with
// used blocks. The blocks keep their order, so consecutive ones stay so, and a view's stay put.
// No block of a layer group moves while a caller holds its planes from Cache::buffers.
//
// Its calls change block numbers, so they must come when a call on the cache has done all else.
class Compactor {
 public:
  using ListVisitor = std::function<void(std::span<int32_t>)>;
  // Visits every list of a layer group's blocks that a sequence or a prefix holds.
  using ForEachList = std::function<void(int layer_group, const ListVisitor&)>;

  Compactor(Storage& storage, ForEachList for_each_list);

  Storage& storage() const { return storage_; }

  // Measuring the stranded memory is slow, so each step uses the bound or the estimate instead.
  int64_t stranded_bytes() const;
  int64_t most_stranded_bytes() const;
  int64_t estimate_stranded_bytes(int64_t most_error);

  // These leave the blocks as they are if the device is busy, or there is no memory for a plan.
  // The first compacts each layer group in which that gains at least `least_bytes`.
  void reclaim_stranded(int64_t least_bytes) noexcept;
  // Shrinks the planes that are mostly free, or with `to_fit` all, if free blocks cost anything.
  void shrink_planes(bool to_fit) noexcept;
  // Notes that a view has gone, which may have kept blocks from moving and planes from shrinking.
  void note_unpin() noexcept;

 private:
  // The planes of a layer group in which a block takes so many bytes, and no whole pages.
  struct PlaneSize {
    int64_t block_bytes;
    std::vector<std::pair<int, int>> planes;  // their layers and PlaneIndex
  };
  struct Group {
    std::vector<PlaneSize> plane_sizes;
    int64_t planes = 0;        // of all those sizes
    int64_t pinned_holes = 0;  // the free blocks that the last compaction had to leave
    int64_t estimate = 0;      // of the stranded bytes
    int64_t estimated_at = 0;  // the allocator's clean_changes() then
    uint64_t estimated_generation = 0;
    bool may_have_long_planes = false;  // which a view kept from shrinking
  };

  int layer_groups() const { return static_cast<int>(groups_.size()); }
  int64_t stranded_bytes(int layer_group) const;
  int64_t most_stranded_bytes(int layer_group) const;
  int64_t closable_holes(int layer_group) noexcept;
  std::vector<int32_t> plan_targets(int layer_group) const;
  void compact(int layer_group, int64_t least_capacity) noexcept;

  Storage& storage_;
  const ForEachList for_each_list_;
  const int64_t page_bytes_;  // 0 on a device that keeps the memory of free blocks
  std::vector<Group> groups_;
};

}  // namespace kvx::core
