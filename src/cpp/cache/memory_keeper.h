#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "cache/attend/step_memory.h"
#include "cache/exact/exact_trimmer.h"
#include "cache/paging/compactor.h"
#include "cache/prefix/prefix_index.h"

namespace kvx::core {

// Storage keeps the used blocks within memory_limit before a call takes them. This keeps all else
// within the allowances after the call, and the spill files near the size of what they hold.
class MemoryKeeper {
 public:
  MemoryKeeper(Storage& storage, ExactStore& exact, ExactTrimmer& trimmer, PrefixIndex& prefixes,
               StepMemory& step_memory, const std::list<Contents*>& sequences);
  MemoryKeeper(const MemoryKeeper&) = delete;
  MemoryKeeper& operator=(const MemoryKeeper&) = delete;

  // Ends each call that may have taken or freed memory. Block numbers may change.
  void settle() noexcept;
  // Gives back all memory and disk space that hold nothing. Returns the fall in resident bytes.
  int64_t release(bool spill);
  // A destructor may run at any moment, so it must not move blocks or wait for a device. It only
  // notes that a sequence or a view has released its blocks, and a later call settles.
  void note_release() noexcept { has_unsettled_release_ = true; }
  void note_unpin() noexcept;
  // Settles only if there has been such a release since the last time.
  void settle_releases() noexcept;
  // What free blocks keep in pages that they share with used ones, if that is more than rounding.
  int64_t stranded_bytes() const { return stranded_bytes(compactors_[0]); }

 private:
  static int64_t stranded_bytes(const Compactor& compactor);
  MemoryUse total_use() const;
  int64_t exact_list_bytes() const;
  bool needs_too_much() const;
  void lower_need() noexcept;
  void warn_of_bookkeeping() noexcept;
  bool spill_more() noexcept;
  void release_workspace() noexcept;
  void lower_waste() noexcept;
  int64_t unreturned_heap_bytes(const MemoryUse& use) noexcept;
  void return_heap() noexcept;

  Storage& storage_;
  ExactStore& exact_;
  ExactTrimmer& trimmer_;
  PrefixIndex& prefixes_;
  StepMemory& step_memory_;
  const std::optional<int64_t> limit_;
  std::vector<Compactor> compactors_;  // for the blocks, and then for each shape of exact copies
  // The extremes of the heap memory in use, since the allocator last gave its free memory back.
  int64_t least_heap_bytes_ = 0;
  int64_t most_heap_bytes_ = 0;
  bool has_unsettled_release_ = false;
  bool has_warned_ = false;
};

}  // namespace kvx::core
