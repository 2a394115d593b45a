#include "cache/edit/history.h"

#include <algorithm>

namespace kvx::core {

int64_t PositionMap::position_of(int64_t index) const {
  const auto after = std::ranges::upper_bound(runs_, index, {}, &Run::index);
  return after == runs_.begin() ? index : index + after[-1].offset;
}

std::optional<int64_t> PositionMap::index_of(int64_t position) const {
  const auto first_position = [](Run run) { return run.index + run.offset; };
  const auto after = std::ranges::upper_bound(runs_, position, {}, first_position);
  const int64_t index = after == runs_.begin() ? position : position - after[-1].offset;
  if (position_of(index) != position) return std::nullopt;
  return index;
}

void PositionMap::truncate(int64_t length) noexcept {
  while (!runs_.empty() && runs_.back().index > length) runs_.pop_back();
}

void PositionMap::place(int64_t first, std::span<const int64_t> positions) {
  truncate(first - 1);
  int64_t index = first;
  for (const int64_t position : positions) {
    if (position != position_of(index)) runs_.push_back({index, position - index});
    ++index;
  }
}

PositionMap PositionMap::after_keeping(std::span<const int64_t> indices, int64_t length) const {
  PositionMap kept;
  int64_t last_offset = 0;
  // The token after the last kept one is the next to be appended.
  for (int64_t index = 0; index <= std::ssize(indices); ++index) {
    const int64_t old_index = index < std::ssize(indices) ? indices[index] : length;
    const int64_t offset = position_of(old_index) - index;
    if (offset != last_offset) kept.runs_.push_back({index, offset});
    last_offset = offset;
  }
  return kept;
}

void EditHistory::note_write(int64_t index) noexcept {
  first_edited_ = std::min(first_edited_.value_or(index), index);
}

// Accepting drafts is no edit, but it may move an edited draft to a lower index.
void EditHistory::note_accept(int64_t first_drafted, int64_t first_moved) noexcept {
  positions_.truncate(first_moved);
  if (first_edited_ && *first_edited_ > first_drafted) note_write(first_moved);
}

void EditHistory::note_keep(PositionMap positions, int64_t first_moved) noexcept {
  positions_ = std::move(positions);
  note_write(first_moved);
}

void EditHistory::note_positions(int64_t first, std::span<const int64_t> positions) {
  positions_.place(first, positions);
  if (!positions_.runs().empty()) note_write(positions_.runs().front().index);
}

void EditHistory::note_truncate(int64_t old_length, int64_t new_length) noexcept {
  positions_.truncate(new_length);
  if (new_length == 0 && old_length > 0) positions_ = {};
  const bool edits_are_gone = first_edited_ && *first_edited_ >= new_length;
  if (edits_are_gone && positions_.runs().empty()) first_edited_.reset();
}

}  // namespace kvx::core
