#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace kvx::core {

// Maps a token's index to its RoPE position, once `keep` or a jump has made the two differ.
class PositionMap {
 public:
  // From the token at `index` on, positions are `offset` greater than indices.
  struct Run {
    int64_t index;
    int64_t offset;
  };

  PositionMap() = default;
  explicit PositionMap(std::vector<Run> runs) : runs_(std::move(runs)) {}
  const std::vector<Run>& runs() const { return runs_; }

  int64_t position_of(int64_t index) const;
  // Returns nothing for the position of a token that `keep` has dropped.
  std::optional<int64_t> index_of(int64_t position) const;
  void truncate(int64_t length) noexcept;
  // Gives the tokens from `first` on these positions, which rise, and are not below theirs so far.
  void place(int64_t first, std::span<const int64_t> positions);
  // Returns the map after only `indices` of `length` tokens are kept.
  PositionMap after_keeping(std::span<const int64_t> indices, int64_t length) const;

 private:
  std::vector<Run> runs_;
};

// How edits have made a sequence differ from what a model would compute for its tokens.
class EditHistory {
 public:
  EditHistory() = default;
  EditHistory(PositionMap positions, std::optional<int64_t> first_edited)
      : positions_(std::move(positions)), first_edited_(first_edited) {}

  const PositionMap& positions() const { return positions_; }
  // The first token that `keep` or a write has changed. Such a sequence cannot be published.
  std::optional<int64_t> first_edited() const { return first_edited_; }

  void note_write(int64_t index) noexcept;
  // `first_moved` is the first index that holds another token than before, or the new length.
  void note_accept(int64_t first_drafted, int64_t first_moved) noexcept;
  void note_keep(PositionMap positions, int64_t first_moved) noexcept;
  // See PositionMap::place. Tokens at other positions than their indices count as edited.
  void note_positions(int64_t first, std::span<const int64_t> positions);
  void note_truncate(int64_t old_length, int64_t new_length) noexcept;

 private:
  PositionMap positions_;
  std::optional<int64_t> first_edited_;
};

}  // namespace kvx::core
