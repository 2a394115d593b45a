#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "cache/exact/exact_store.h"
#include "cache/sequence_state.h"

namespace kvx::core {

enum class StepKind { kAppend, kAttend, kAppendAndAttend };

// Decides which exact copies go before their layer's next append would drop them: those that make
// a cache as large as float16, and those that do not fit in its memory_limit.
class ExactTrimmer {
 public:
  ExactTrimmer(ExactStore& exact, Storage& storage, const std::list<Contents*>& sequences);

  // Ends an append or an attend that has succeeded.
  void finish_step(Sequences members, int layer, StepKind kind) noexcept;
  // Warns once if the segments' queries needed copies that went before any query had attended.
  void warn_if_attended_late(Sequences members, int layer,
                             std::span<const Segment> segments) noexcept;

  // Drops the copies that are missed least, and warns if that costs accuracy. Returns false if
  // there are none left.
  bool drop_some() noexcept;
  // Lets the sequences keep all their copies again, once they hold less than when some had to go.
  void restore_if_sequences_shrank() noexcept;
  // Starts afresh, for a cache that has been cleared.
  void reset() noexcept;

 private:
  bool is_reduced() const;
  int64_t table_entries() const;
  int64_t surplus(const ExactCopy& copy) const;
  void drop_long_copies(ExactCopies& copies, int layer) noexcept;
  bool takes_share_of_float16(const Contents& contents, double share) const;
  void stay_below_float16(Contents& contents, int layer, StepKind kind) noexcept;
  bool drop_surplus(bool even_unattended) noexcept;
  void halve_kept_tokens() noexcept;
  void warn_of_limit() noexcept;

  // The bytes of a block in a layer group's layers that keep copies.
  struct BlockBytes {
    int64_t stored = 0;
    int64_t as_float16 = 0;
  };

  ExactStore& exact_;
  Storage& storage_;
  const Layout& layout_;
  const std::list<Contents*>& sequences_;
  std::vector<BlockBytes> block_bytes_;  // for each layer group
  std::vector<int64_t> copy_bytes_;      // of one token, for each layer
  int64_t entries_at_drop_ = 0;
  bool has_warned_of_limit_ = false;
  bool has_warned_of_order_ = false;
};

}  // namespace kvx::core
