#include "cache/paging/contents.h"

#include <algorithm>

#include "base/message.h"

namespace kvx::core {

int64_t PositionMap::position(int64_t index) const {
  const auto after = std::ranges::upper_bound(runs_, index, {}, &Run::index);
  return index + (after == runs_.begin() ? 0 : after[-1].offset);
}

std::optional<int64_t> PositionMap::index(int64_t wanted) const {
  const auto after =
      std::ranges::upper_bound(runs_, wanted, {}, [](Run run) { return run.index + run.offset; });
  const int64_t found = wanted - (after == runs_.begin() ? 0 : after[-1].offset);
  return position(found) == wanted ? std::optional(found) : std::nullopt;
}

void PositionMap::truncate(int64_t length) noexcept {
  while (!runs_.empty() && runs_.back().index > length) runs_.pop_back();
}

PositionMap PositionMap::keeping(std::span<const int64_t> indices, int64_t length) const {
  PositionMap kept;
  int64_t offset = 0;
  for (int64_t i = 0; i <= std::ssize(indices); ++i) {
    const int64_t own = position(i < std::ssize(indices) ? indices[i] : length) - i;
    if (own != offset) kept.runs_.push_back({i, offset = own});
  }
  return kept;
}

Contents::Contents(const Layout& layout_)
    : layout(&layout_),
      tables(layout_.groups.size()),
      lengths(layout_.layers.size()),
      exact(layout_.exact_layers ? lengths.size() : 0),
      choices(layout_.sparse ? lengths.size() : 0) {}

Contents Contents::clone() const {
  Contents copy;
  copy.layout = layout;
  copy.tables.reserve(tables.size());
  for (const BlockTable& table : tables) copy.tables.push_back(table.clone());
  copy.lengths = lengths;
  copy.claimed = claimed;
  copy.step_start = step_start;
  copy.reach = reach;
  copy.reach_at_step_start = reach_at_step_start;
  copy.checkpoint = checkpoint;
  copy.loaded_reach = loaded_reach;
  copy.edited_from = edited_from;
  copy.positions = positions;
  copy.exact = exact;
  copy.long_copy_layer = long_copy_layer;
  copy.choices = choices;
  copy.has_written_anchors = has_written_anchors;
  return copy;
}

int64_t Contents::length() const { return std::ranges::min(lengths); }

std::pair<int64_t, int64_t> Contents::missing(int group) const {
  const int64_t window = layout->groups[group].window, freed_end = gap_begin() + gap(group);
  if (!window || loaded_reach - window <= layout->sink_tokens) return {gap_begin(), freed_end};
  return {layout->sink_tokens, std::max(loaded_reach - window, gap(group) ? freed_end : 0)};
}

bool Contents::holds(int group, int64_t start, int64_t stop) const {
  const auto [begin, end] = missing(group);
  return std::max(start, begin) >= std::min(stop, end);
}

void Contents::check_held(const char* operation, int group, int64_t start, int64_t stop) const {
  if (holds(group, start, stop)) return;
  const auto [begin, end] = missing(group);
  fail<std::out_of_range>(operation, ": token ", std::max(start, begin),
                          " has left the window of layer ", layout->groups[group].layers[0],
                          " and was freed. Use tokens from ", end, " on",
                          begin ? text(", or those before ", begin) : "", ".");
}

Segment Contents::segment(int group, int64_t start, int64_t stop) const {
  return {tables[group].data(), place(group, stop), stop - start, 0, 0};
}

void Contents::start_at(int64_t length, int64_t least_length) noexcept {
  std::ranges::fill(lengths, length);
  claimed = step_start = length;
  reach = reach_at_step_start = least_length;
}

void Contents::go_back(int64_t length) noexcept {
  if (length <= layout->sink_tokens) loaded_reach = 0;
  for (Choice& choice : choices) {
    if (choice.used_at > length) choice.lists = 0;
  }
  // Undoing a step also undoes what it took from the reach.
  if (length <= step_start) reach = std::min(reach, reach_at_step_start);
  reach = length <= layout->sink_tokens ? 0 : std::min(reach, length);
  reach_at_step_start = std::min(reach_at_step_start, reach);
  step_start = std::min(step_start, length);
  if (checkpoint > length) checkpoint = length;
}

void Contents::check_reach(const char* operation, int64_t target) const {
  // The rule does not look at which blocks happen to be held, so it is the same at any block size.
  if (target >= reach || target == step_start || target == length() ||
      target <= layout->sink_tokens) {
    return;
  }
  fail(operation, ": cannot go back to ", target,
       " tokens: with a window, the sequence can go back to ", std::min(reach, length()),
       " at most. Raise max_rollback, which is ", layout->max_rollback,
       ", or truncate to 0 and start again.");
}

}  // namespace kvx::core
