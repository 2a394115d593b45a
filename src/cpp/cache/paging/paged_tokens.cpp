#include "cache/paging/paged_tokens.h"

#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::core {

TokenRange unneeded_tokens(const Layout& layout, int layer_group, int64_t floor) {
  const int64_t window = layout.layer_groups[layer_group].window;
  if (!window || floor - window <= layout.sink_tokens) return {};
  return {layout.sink_tokens, floor - window};
}

PagedTokens::PagedTokens(const Layout& layout)
    : layout_(&layout),
      tables_(layout.layer_groups.size()),
      lengths_(layout.layers.size()),
      frames_(layout) {}

PagedTokens::PagedTokens(const Layout& layout, const PrefixBlocks& prefix,
                         const std::function<int32_t(int, int64_t)>& block_at)
    : PagedTokens(layout) {
  int64_t floor = 0;
  for (int layer_group = 0; layer_group < std::ssize(tables_); ++layer_group) {
    BlockTable& table = tables_[layer_group];
    const int64_t first = prefix.first_blocks[layer_group];
    const int64_t sinks = std::min(layout.sink_blocks, first);
    table.reserve(sinks + prefix.blocks - first + 1);
    for (int64_t block = 0; block < sinks; ++block) table.push(block_at(layer_group, block));
    table.set_gap(first - sinks);
    for (int64_t block = first; block < prefix.blocks; ++block)
      table.push(block_at(layer_group, block));
    if (first > sinks) {
      floor = std::max(floor, first * layout.block_size + layout.layer_groups[layer_group].window);
    }
  }
  note_start(prefix.blocks * layout.block_size, floor);
}

int64_t PagedTokens::gap_blocks_at(int layer_group, int64_t new_length) const {
  const int64_t window = layout_->layer_groups[layer_group].window;
  const int64_t gap = tables_[layer_group].gap();
  if (!window || new_length <= reserved_length_) return gap;
  // This counts from the length before the step, so that an append longer than the window works.
  const int64_t first_needed = wanted_floor(length()) - window;
  return std::max(gap, first_needed / layout_->block_size - layout_->sink_blocks);
}

Segment PagedTokens::segment(int layer, TokenRange tokens) const {
  const int layer_group = layout_->layers[layer].layer_group;
  return {.blocks = tables_[layer_group].data(),
          .end = end_place(layer_group, tokens.end),
          .count = tokens.size(),
          .batch = 0,
          .first = 0,
          .frame = frames_[layer]};
}

Tensor PagedTokens::export_table(int layer_group) {
  BlockTable& table = tables_[layer_group];
  if (table.gap() == 0) return table.export_entries();
  // The table itself leaves the freed blocks out, so that it never grows.
  Tensor spread = allocate_host({nullptr, kInt32, {table.size() + table.gap()}});
  auto* entry = std::copy_n(table.data(), layout_->sink_blocks, static_cast<int32_t*>(spread.data));
  entry = std::fill_n(entry, table.gap(), kNoBlock);
  std::copy(table.data() + layout_->sink_blocks, table.data() + table.size(), entry);
  spread.read_only = true;
  return spread;
}

TokenRange PagedTokens::missing(int layer_group) const {
  const TokenRange freed{gap_begin(), gap_begin() + gap(layer_group)};
  TokenRange never_loaded = unneeded_tokens(*layout_, layer_group, loaded_floor_);
  if (never_loaded.empty()) return freed;
  if (!freed.empty()) never_loaded.end = std::max(never_loaded.end, freed.end);
  return never_loaded;
}

bool PagedTokens::holds(int layer_group, TokenRange tokens) const {
  const TokenRange lacking = missing(layer_group);
  return std::max(tokens.begin, lacking.begin) >= std::min(tokens.end, lacking.end);
}

void PagedTokens::check_held(const char* operation, int layer_group, TokenRange tokens) const {
  if (holds(layer_group, tokens)) return;
  const auto [begin, end] = missing(layer_group);
  fail<std::out_of_range>(
      operation, ": token ", std::max(tokens.begin, begin), " has left the window of layer ",
      layout_->layer_groups[layer_group].layers[0], " and was freed. Use tokens from ", end, " on",
      begin ? text(", or those before ", begin) : "", ".");
}

void PagedTokens::check_between_steps(const char* operation) const {
  const auto [least, most] = std::minmax_element(lengths_.begin(), lengths_.end());
  if (*least == *most) return;
  fail(operation, ": the sequence is in mid-step: layer ", most - lengths_.begin(), " holds ",
       *most, " tokens and layer ", least - lengths_.begin(), " holds ", *least,
       ". Append to every layer, or call truncate(", *least, ").");
}

// The rule does not look at which blocks happen to be held, so it is the same at any block size.
void PagedTokens::check_can_go_back(const char* operation, int64_t target) const {
  if (target >= rollback_floor_ || target <= layout_->sink_tokens) return;
  if (target == length_before_step_ || target == length()) return;
  fail(operation, ": cannot go back to ", target,
       " tokens: with a window, the sequence can go back to ", std::min(rollback_floor_, length()),
       " at most. Raise max_rollback, which is ", layout_->max_rollback,
       ", or truncate to 0 and start again.");
}

void PagedTokens::set_checkpoint(bool on) noexcept {
  checkpoint_ = on ? std::optional(length()) : std::nullopt;
}

// The least length that a sequence of this length must be able to go back to.
int64_t PagedTokens::wanted_floor(int64_t length) const {
  return std::min(length - layout_->max_rollback, checkpoint_.value_or(INT64_MAX));
}

void PagedTokens::raise_floor(int64_t length) noexcept {
  const int64_t floor = wanted_floor(length);
  const int64_t window = layout_->least_window;
  if (window && floor - window > layout_->sink_tokens) {
    rollback_floor_ = std::max(rollback_floor_, floor);
  }
}

void PagedTokens::note_start(int64_t length, int64_t floor) noexcept {
  std::ranges::fill(lengths_, length);
  reserved_length_ = length;
  length_before_step_ = length;
  rollback_floor_ = floor;
  floor_before_step_ = floor;
}

void PagedTokens::note_step(int64_t reserved_length) noexcept {
  length_before_step_ = length();
  // What the windows have just freed counts from the length before the step.
  raise_floor(length_before_step_);
  floor_before_step_ = rollback_floor_;
  reserved_length_ = reserved_length;
  raise_floor(reserved_length);
}

void PagedTokens::note_rollback(int64_t length) noexcept {
  // Undoing a step also undoes what it added to the floor.
  if (length <= length_before_step_)
    rollback_floor_ = std::min(rollback_floor_, floor_before_step_);
  rollback_floor_ = std::min(rollback_floor_, length);
  if (length <= layout_->sink_tokens) {
    rollback_floor_ = 0;
    loaded_floor_ = 0;
  }
  floor_before_step_ = std::min(floor_before_step_, rollback_floor_);
  length_before_step_ = std::min(length_before_step_, length);
  if (checkpoint_ && *checkpoint_ > length) checkpoint_ = length;
}

}  // namespace kvx::core
