#pragma once

#include <cstdint>
#include <span>

#include "cache/state.h"

namespace kvx::core {

// Gets the slots for appended tokens in every layer, and frees what the windows have left behind.
// It tries first and commits after, so that a step can only fail before it starts.
class SlotReservation {
 public:
  // That layer of sequence i is about to get segments[i].count more tokens.
  SlotReservation(CacheState& cache, Sequences members, int layer,
                  std::span<const Segment> segments)
      : cache_(cache),
        layout_(cache.layout),
        members_(members),
        layer_(layer),
        segments_(segments) {}

  // The freed blocks that a sequence will have in a group once this is committed.
  int64_t gap_after(size_t member, int group) const;
  void reserve(const char* operation);
  void commit() noexcept;

 private:
  int64_t end(size_t member) const {
    return members_[member]->contents.lengths[layer_] + segments_[member].count;
  }
  bool extends(size_t member) const { return end(member) > members_[member]->contents.claimed; }
  // The least length that a sequence of this length must be able to go back to.
  int64_t reach_from(const Contents& contents, int64_t length) const;
  void advance_reach(Contents& contents, int64_t length) const;

  void count_demand();
  int64_t count_freed(int group);
  int64_t count_tail_copies(int group);
  void extend(Contents& contents, int group, int64_t end) noexcept;

  CacheState& cache_;
  const Layout& layout_;
  const Sequences members_;
  const int layer_;
  const std::span<const Segment> segments_;
};

}  // namespace kvx::core
