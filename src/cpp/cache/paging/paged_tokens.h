#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "backend/jobs.h"
#include "backend/layout.h"
#include "cache/centring/frames.h"
#include "cache/paging/block_table.h"

namespace kvx::core {

// The tokens [begin, end) of a sequence.
struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;

  bool empty() const { return begin >= end; }
  int64_t size() const { return end - begin; }
};

// Where a caller's rows end if they start at `start`. No argument can make the sum overflow.
inline int64_t end_of_rows(int64_t start, const Tensor& rows) {
  return std::min(start, INT64_MAX / 2) + std::min(rows.shape[0], INT64_MAX / 2);
}

// The tokens that no query of a layer group needs, if the sequence never goes back below `floor`.
TokenRange unneeded_tokens(const Layout& layout, int layer_group, int64_t floor);

// The first `blocks` blocks of a prompt. Each layer group has the blocks of the sink tokens, and
// those from its entry of `first_blocks` on.
struct PrefixBlocks {
  int64_t blocks = 0;
  std::vector<int64_t> first_blocks;
};

// Where one sequence's tokens are: a block table for each layer group, and a length and a frame for
// each layer. A token's *index* counts all tokens, and its *place* only those that the table still
// holds. Copying this shares no block: Pager::share does.
class PagedTokens {
 public:
  explicit PagedTokens(const Layout& layout);
  // A sequence of whole blocks. block_at(layer group, i) names the prompt's block i.
  PagedTokens(const Layout& layout, const PrefixBlocks& prefix,
              const std::function<int32_t(int, int64_t)>& block_at);

  // The tokens that every layer holds.
  int64_t length() const { return std::ranges::min(lengths_); }
  int64_t length(int layer) const { return lengths_[layer]; }
  // The tokens that have slots. The first layer of a step reserves them for all layers.
  int64_t reserved_length() const { return reserved_length_; }
  // The least length that the windows allow going back to.
  int64_t rollback_floor() const { return rollback_floor_; }

  const Frames& frames() const { return frames_; }
  Frames& frames() { return frames_; }
  const BlockTable& table(int layer_group) const { return tables_[layer_group]; }
  // A window has freed the tokens [gap_begin(), gap_begin() + gap(layer group)).
  int64_t gap_begin() const { return layout_->sink_blocks * layout_->block_size; }
  int64_t gap(int layer_group) const { return tables_[layer_group].gap() * layout_->block_size; }
  // The gap in blocks, once a layer has grown to `length`.
  int64_t gap_blocks_at(int layer_group, int64_t length) const;
  // The place and the block of a token that is held.
  int64_t place_of(int layer_group, int64_t index) const {
    return index < gap_begin() ? index : index - gap(layer_group);
  }
  int32_t block_of(int layer_group, int64_t index) const {
    return tables_[layer_group][place_of(layer_group, index) / layout_->block_size];
  }
  // The place at which a run of held tokens ends. It differs for a run that ends at the gap.
  int64_t end_place(int layer_group, int64_t end) const {
    return end <= gap_begin() ? end : end - gap(layer_group);
  }

  // Calls body(first slot, count) for each run of consecutive slots of some held tokens.
  template <class Body>
  void for_slot_runs(int layer_group, TokenRange tokens, const Body& body) const {
    const int64_t block_size = layout_->block_size;
    int64_t run_begin = 0;
    int64_t run_end = 0;
    for (int64_t index = tokens.begin; index < tokens.end;) {
      const int64_t slot = block_of(layer_group, index) * block_size + index % block_size;
      const int64_t count = std::min(tokens.end - index, block_size - index % block_size);
      if (slot != run_end) {
        if (run_begin < run_end) body(run_begin, run_end - run_begin);
        run_begin = slot;
      }
      run_end = slot + count;
      index += count;
    }
    if (run_begin < run_end) body(run_begin, run_end - run_begin);
  }
  // Describes some held tokens of a layer to the kernels that store and gather.
  Segment segment(int layer, TokenRange tokens) const;
  // See Sequence::block_table.
  Tensor export_table(int layer_group);

  // The tokens that a layer group lacks: the freed ones, and those that a snapshot did not have.
  TokenRange missing(int layer_group) const;
  bool holds(int layer_group, TokenRange tokens) const;
  void check_held(const char* operation, int layer_group, TokenRange tokens) const;
  void check_between_steps(const char* operation) const;
  void check_can_go_back(const char* operation, int64_t length) const;

  // Notes that a layer, or every layer, has been written up to a length that was reserved.
  void mark_written(int layer, int64_t length) noexcept { lengths_[layer] = length; }
  void mark_all_written() noexcept { std::ranges::fill(lengths_, reserved_length_); }
  // Only a Compactor may change these.
  std::span<int32_t> blocks_to_renumber(int layer_group) { return tables_[layer_group].entries(); }
  // While it is on, the windows keep what going back to the present length needs.
  void set_checkpoint(bool on) noexcept;

 private:
  friend class Pager;
  friend class SlotReserver;
  friend class TokenPacker;

  int64_t wanted_floor(int64_t length) const;
  void raise_floor(int64_t length) noexcept;
  // These three record a change that has been made to the tables, or is about to be.
  void note_start(int64_t length, int64_t floor) noexcept;
  void note_step(int64_t reserved_length) noexcept;
  void note_rollback(int64_t length) noexcept;

  const Layout* layout_;
  std::vector<BlockTable> tables_;
  std::vector<int64_t> lengths_;
  Frames frames_;
  int64_t reserved_length_ = 0;
  int64_t length_before_step_ = 0;
  int64_t rollback_floor_ = 0;
  int64_t floor_before_step_ = 0;
  int64_t loaded_floor_ = 0;  // a snapshot has only what the windows need from this length on
  std::optional<int64_t> checkpoint_;
};

}  // namespace kvx::core
