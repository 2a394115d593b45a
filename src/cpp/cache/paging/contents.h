#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/jobs.h"
#include "backend/layout.h"
#include "cache/exact/exact_store.h"
#include "cache/paging/block_table.h"
#include "cache/sparse/choice.h"

namespace kvx::core {

// Maps a token's index to its RoPE position, once `keep` has made the two differ.
class PositionMap {
 public:
  struct Run {
    int64_t index;   // from here on,
    int64_t offset;  // positions are this much greater
  };

  PositionMap() = default;
  explicit PositionMap(std::vector<Run> runs) : runs_(std::move(runs)) {}
  const std::vector<Run>& runs() const { return runs_; }

  int64_t position(int64_t index) const;
  // The inverse. Nothing for the position of an evicted token.
  std::optional<int64_t> index(int64_t position) const;
  void truncate(int64_t length) noexcept;
  // The map after only `indices` of `length` tokens are kept.
  PositionMap keeping(std::span<const int64_t> indices, int64_t length) const;

 private:
  std::vector<Run> runs_;
};

// What a sequence holds: the part that a fork copies and a reorder exchanges.
struct Contents {
  explicit Contents(const Layout& layout);
  // A copy that holds no block yet.
  Contents clone() const;

  int64_t length() const;  // the least of `lengths`

  // The freed tokens of a group are [gap_begin(), gap_begin() + gap(group)).
  int64_t gap_begin() const { return layout->sink_blocks * layout->block_size; }
  int64_t gap(int group) const { return tables[group].gap() * layout->block_size; }
  // Where the group's table has a token that is held, or the end of a run of such tokens.
  int64_t place(int group, int64_t index) const {
    return index <= gap_begin() ? index : index - gap(group);
  }
  int32_t block_of(int group, int64_t index) const {
    return tables[group][(index < gap_begin() ? index : index - gap(group)) / layout->block_size];
  }
  // Calls body(first slot, count) for each block's part of the held tokens [start, stop).
  template <class Body>
  void for_slots(int group, int64_t start, int64_t stop, const Body& body) const {
    const int64_t size = layout->block_size;
    for (int64_t count; start < stop; start += count) {
      count = std::min(stop - start, size - start % size);
      body(block_of(group, start) * size + start % size, count);
    }
  }
  // The same for each run of consecutive slots.
  template <class Body>
  void for_runs(int group, int64_t start, int64_t stop, const Body& body) const {
    int64_t first = 0, end = 0;
    for_slots(group, start, stop, [&](int64_t slot, int64_t count) {
      if (slot != end && first < end) body(first, end - first);
      if (slot != end) first = slot;
      end = slot + count;
    });
    if (first < end) body(first, end - first);
  }
  // The tokens that a group lacks: the freed ones, and those that a snapshot did not have.
  std::pair<int64_t, int64_t> missing(int group) const;
  // Whether the group holds all of the tokens [start, stop).
  bool holds(int group, int64_t start, int64_t stop) const;
  void check_held(const char* operation, int group, int64_t start, int64_t stop) const;
  // Such tokens, for the kernels.
  Segment segment(int group, int64_t start, int64_t stop) const;
  // Throws unless the windows allow going back to this length.
  void check_reach(const char* operation, int64_t length) const;

  // For tables that were filled from a snapshot or a prefix.
  void start_at(int64_t length, int64_t least_length) noexcept;
  void note_edit(int64_t index) { edited_from = std::min(edited_from.value_or(index), index); }
  // Notes that the tokens from this length on are gone.
  void go_back(int64_t length) noexcept;

  const Layout* layout;
  std::vector<BlockTable> tables;  // one for each group
  std::vector<int64_t> lengths;    // each layer's write cursor
  int64_t claimed = 0;             // the greatest of them: slots up to here are the sequence's own
  int64_t step_start = 0;          // the length before the latest step
  int64_t reach = 0;               // the least length that the windows allow
  int64_t reach_at_step_start = 0;
  // While this is set, the windows keep what going back to it needs, past max_rollback.
  std::optional<int64_t> checkpoint;
  int64_t loaded_reach = 0;  // a snapshot has only what the windows need from this length on
  std::optional<int64_t> edited_from;  // the first token that `keep` or `write` has changed
  PositionMap positions;
  std::vector<ExactCopy> exact;  // for each layer, if any has a copy
  std::optional<int> long_copy_layer;
  std::vector<Choice> choices;  // for each layer of a sparse cache
  bool has_written_anchors = false;

 private:
  Contents() = default;
};

}  // namespace kvx::core
