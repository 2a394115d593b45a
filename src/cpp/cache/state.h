// The bookkeeping behind the handles of kvx/cache.h.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/jobs.h"
#include "backend/layout.h"
#include "base/fork_safe_mutex.h"
#include "cache/paging/contents.h"
#include "cache/paging/storage.h"
#include "cache/prefix/prefix_index.h"
#include "cache/queue/call_order.h"

namespace kvx::core {

// Its constructor and destructor take the cache's lock.
struct SequenceState {
  explicit SequenceState(std::shared_ptr<CacheState> owner);
  ~SequenceState();
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  // Takes the cache's lock, and checks that the sequence is not freed.
  std::unique_lock<std::mutex> enter(const char* operation) const;
  void check_live(const char* operation) const;
  void check_between_steps(const char* operation) const;

  const std::shared_ptr<CacheState> cache;
  Contents contents;
  bool freed = false;
  std::list<SequenceState*>::iterator entry;
};

using Sequences = std::span<SequenceState* const>;

// Everything here needs `mutex`, except `layout`, `turns` and `checked_layer`.
class CacheState {
 public:
  explicit CacheState(const CacheOptions& options);

  // Waits for the queued calls, and takes the lock.
  std::unique_lock<std::mutex> enter();
  // The same, for calls that touch no plane.
  std::unique_lock<std::mutex> enter_to_release();
  int checked_layer(const char* operation, int64_t layer) const;
  int groups() const { return static_cast<int>(layout.groups.size()); }

  // Makes a clone a second holder of its blocks.
  void hold(const Contents& contents) noexcept;
  // Adds free blocks to a table with room for them until it has `slots` slots, and notes how far
  // the entries from `first_written` on are filled.
  void fill_table(BlockTable& table, int group, int64_t slots, int64_t first_written) noexcept;
  // Lets go of the blocks that no layer's cursor reaches any more.
  void release_tail(Contents& contents) noexcept;
  void truncate(Contents& contents, int64_t length) noexcept;
  void clear() noexcept;

  // Adds to `tallied` the blocks of the places [begin, end) in a group's table that have other
  // holders too, and returns their number.
  int64_t tally_shared(const Contents& contents, int group, int64_t begin, int64_t end);
  // Gives the sequence its own copy of those. It needs that many free blocks and reserved `moves`.
  void unshare(Contents& contents, int group, int64_t begin, int64_t end) noexcept;

  // Both of those, with the room for it.
  void own_blocks(const char* operation, Contents& contents, int group, int64_t begin, int64_t end);

  void note_table_change() { ++table_changes_; }
  uint64_t generation() const { return table_changes_ + storage.generation(); }
  // Block numbers from another epoch mean nothing.
  uint64_t epoch() const { return epoch_; }

  ForkSafeMutex mutex;
  CallOrder turns;
  const Layout layout;
  Storage storage;
  ExactStore exact;
  PrefixIndex prefixes;
  int64_t prefix_hits = 0, prefix_hit_tokens = 0;
  std::list<SequenceState*> sequences;

  // The current call's. They are kept so that a step allocates nothing.
  struct Scratch {
    std::vector<Segment> segments;
    std::vector<int64_t> positions;
    std::vector<int64_t> demand;  // blocks, for each group
    std::vector<int64_t> tallied;
    std::vector<SlotMove> moves;
    std::vector<Segment> exact_segments, sparse_segments;
    std::vector<int32_t> exact_slots, sparse_tables;
    std::vector<int64_t> named_blocks;
    Choice named_choice;  // or the one in the making
    Tensor prior;
  } scratch;

 private:
  uint64_t table_changes_ = 0;
  uint64_t epoch_ = 0;
};

// For the parts of kvx that work on handles from outside their classes.
struct Access {
  static const std::shared_ptr<CacheState>& cache(const Sequence& sequence) {
    return sequence.state_->cache;
  }
  static const std::shared_ptr<CacheState>& cache(const Batch& batch) { return batch.cache_; }
  static const std::shared_ptr<CacheState>& cache(const Cache& cache) { return cache.state_; }
  static SequenceState& state(const Sequence& sequence) { return *sequence.state_; }
  static std::vector<SequenceState*> members(const Sequence& sequence) {
    return {sequence.state_.get()};
  }
  static const std::vector<SequenceState*>& members(const Batch& batch) { return batch.states_; }

  // For adapters, which cannot choose when their host forks or how far it rolls back.
  static Sequence fork_in_mid_step(const Sequence& sequence);
  static void set_checkpoint(Sequence& sequence, bool on);
};

}  // namespace kvx::core
