// The bookkeeping behind the handles of kvx/cache.h.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "core/block_table.h"
#include "core/fork_safe_mutex.h"
#include "core/jobs.h"
#include "core/layout.h"
#include "core/storage.h"

namespace kvx::core {

// What a sequence holds: the part that a fork copies and a reorder exchanges.
struct Contents {
  BlockTable table;
  std::vector<int64_t> lengths;  // each layer's write cursor
  int64_t claimed = 0;           // the greatest of them: slots up to here are the sequence's own

  int64_t length() const;  // the least of them
};

// Its constructor and destructor take the cache's lock.
struct SequenceState {
  explicit SequenceState(std::shared_ptr<CacheState> owner);
  ~SequenceState();
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  void check_live(const char* operation) const;
  void check_between_steps(const char* operation) const;

  const std::shared_ptr<CacheState> cache;
  Contents contents;
  bool freed = false;
  std::list<SequenceState*>::iterator entry;
};

using Sequences = std::span<SequenceState* const>;

// Everything here needs `mutex`, except the constant `layout`.
class CacheState {
 public:
  explicit CacheState(const CacheOptions& options);

  int checked_layer(const char* operation, int64_t layer) const;

  // Makes the slots up to each segment's end the sequence's own, in every layer, and points the
  // segments to the block tables. It does so for all sequences, or throws and does so for none.
  void claim(const char* operation, Sequences members, std::span<Segment> segments);
  // Lets go of the blocks that no layer's cursor reaches any more.
  void release_tail(Contents& contents) noexcept;
  void truncate(Contents& contents, int64_t length) noexcept;
  // A copy that holds no block yet: `hold` makes it a second holder, and cannot fail.
  static Contents copy_of(const Contents& contents);
  void hold(const Contents& contents) noexcept;
  void clear() noexcept;

  uint64_t generation() const { return table_changes_ + storage.generation(); }
  // Block numbers from another epoch mean nothing.
  uint64_t epoch() const { return epoch_; }

  ForkSafeMutex mutex;
  const Layout layout;
  Storage storage;
  std::list<SequenceState*> sequences;
  std::vector<Segment> segments;  // of the current call; kept so that a step allocates nothing

 private:
  // A sequence that is about to append into a partly filled block with other holders.
  struct SharedTail {
    int32_t block;
    bool at_fill_mark;
  };

  int64_t count_tail_copies();
  void extend(Contents& contents, int64_t end) noexcept;

  std::vector<SharedTail> shared_tails_;
  std::vector<SlotMove> moves_;
  uint64_t table_changes_ = 0;
  uint64_t epoch_ = 0;
};

}  // namespace kvx::core
