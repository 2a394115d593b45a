#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>

#include "cache/attend/step_memory.h"
#include "cache/cache_lock.h"
#include "cache/exact/exact_store.h"
#include "cache/memory_keeper.h"
#include "cache/paging/pager.h"
#include "cache/paging/slot_reserver.h"
#include "cache/paging/token_packer.h"
#include "cache/prefix/prefix_index.h"
#include "cache/queue/call_order.h"
#include "cache/sequence_state.h"

namespace kvx::core {

// What the handles of one Cache share: its lock, and its parts. Each part owns its state. This
// class holds only the few operations that must reach all parts at once.
class CacheState {
 public:
  explicit CacheState(const CacheOptions& options);

  // ---- These need no lock. ----

  const Layout& layout() const { return layout_; }
  Device& device() const { return storage_.device(); }
  CacheLock& cache_lock() { return cache_lock_; }
  CallOrder& call_order() { return call_order_; }
  // The blocks that deferred steps may still take, in each layer group.
  std::atomic<int64_t>& deferred_blocks() { return deferred_blocks_; }
  int checked_layer(const char* operation, int64_t layer) const;

  // Takes the lock, ahead of any queued calls. A destructor uses CacheLock::drop instead.
  std::unique_lock<std::mutex> lock() { return cache_lock_.acquire(); }
  // Waits for the queued calls first. This suits calls that touch no plane.
  std::unique_lock<std::mutex> lock_after_queue();
  // Also checks that this process may use the planes. Most calls start with this.
  std::unique_lock<std::mutex> enter();

  // ---- All else needs the lock. ----

  Storage& storage() { return storage_; }
  Pager& pager() { return pager_; }
  SlotReserver& reserver() { return reserver_; }
  TokenPacker& packer() { return packer_; }
  ExactStore& exact() { return exact_; }
  ExactTrimmer& exact_trimmer() { return exact_trimmer_; }
  PrefixIndex& prefixes() { return prefixes_; }
  StepMemory& step_memory() { return step_memory_; }

  std::list<Contents*>::iterator add_sequence(Contents& contents);
  // Also releases what the sequence holds. A destructor calls this, so it does not settle.
  void remove_sequence(std::list<Contents*>::iterator entry) noexcept;
  // Makes a copy of a sequence's contents one more holder of its blocks.
  void share(const Contents& contents) noexcept;
  void truncate(Contents& contents, int64_t length) noexcept;
  // Gives back what a failed step has reserved and not written.
  void abandon_step(Contents& contents) noexcept;

  // Ends each call that may have taken or freed memory. It may renumber blocks and drop copies.
  void settle_memory() noexcept { memory_keeper_.settle(); }
  // Counts a sequence that has just come to share another's blocks, and settles.
  void admit(Contents& contents) noexcept;
  // Releases the blocks of a view. A destructor calls this too.
  void unpin(const PinnedBlocks& pinned) noexcept;

  // See the functions of these names in Cache.
  void clear() noexcept;
  int64_t release_memory(bool spill);
  Stats stats();

 private:
  void wait_for_other_thread(std::unique_lock<std::mutex>& held);
  void finish_shrinking(Contents& contents) noexcept;

  CacheLock cache_lock_;
  CallOrder call_order_;
  std::atomic<int64_t> deferred_blocks_ = 0;
  const Layout layout_;
  Storage storage_;
  Pager pager_{storage_};
  SlotReserver reserver_{pager_};
  TokenPacker packer_{pager_};
  ExactStore exact_;
  PrefixIndex prefixes_{storage_, exact_};
  StepMemory step_memory_{storage_, pager_, exact_};
  std::list<Contents*> sequences_;
  ExactTrimmer exact_trimmer_{exact_, storage_, sequences_};
  MemoryKeeper memory_keeper_{storage_,  exact_,       exact_trimmer_,
                              prefixes_, step_memory_, sequences_};
};

}  // namespace kvx::core
