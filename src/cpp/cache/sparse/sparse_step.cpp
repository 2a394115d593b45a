#include "cache/sparse/sparse_step.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/message.h"
#include "cache/sparse/summaries.h"

namespace kvx::core {
namespace {

int count_lists(Retrieval retrieval, const AttendJob& job) {
  if (retrieval == Retrieval::kLayer) return 1;
  return retrieval == Retrieval::kKvHead ? job.keys.heads : job.query_heads;
}

void sort_and_check(std::span<int64_t> list, int64_t held_blocks) {
  if (list.empty()) return;
  std::ranges::sort(list);
  if (list.front() < 0 || list.back() >= held_blocks) {
    fail<std::out_of_range>("attend: blocks holds ", list.front() < 0 ? list.front() : list.back(),
                            " but the layer has blocks 0 to ", held_blocks - 1, ".");
  }
  if (const auto twice = std::ranges::adjacent_find(list); twice != list.end()) {
    fail("attend: blocks holds ", *twice, " twice. Name each block once.");
  }
}

}  // namespace

bool SparseStep::begin(const Checks& checks, int layer, const AttendOptions& options,
                       const AttendJob& job, bool is_batched) {
  if (options.dense + options.sparse.has_value() + (options.blocks != nullptr) > 1) {
    fail("attend: blocks and sparse each say which blocks to see. Pass one of them.");
  }
  if (options.importance) check_has_block_anchors("attend", layout_, layer);
  if (options.sparse) {
    if (!layout_.sparse) check_has_summaries("attend", layout_, layer);
    check_rule("attend", layout_.sparse->anchor, *options.sparse, std::ssize(layout_.layers));
  }
  layer_ = layer;
  rule_.reset();
  named_.lists = 0;
  if (options.blocks) {
    take_named_blocks(checks, *options.blocks, job, is_batched);
  } else if (!options.dense && layout_.layers[layer].summaries.count > 0) {
    rule_ = options.sparse.value_or(layout_.sparse->rule);
  }
  return rule_ || named_.lists > 0;
}

void SparseStep::take_named_blocks(const Checks& checks, const Tensor& blocks, const AttendJob& job,
                                   bool is_batched) {
  if (is_batched || job.segments[0].count != 1 || job.rule.window) {
    fail("attend: blocks is for one query of one sequence, on a layer without a window.",
         " Use a mask otherwise.");
  }
  const int kv_heads = layout_.layers[layer_].keys.heads;
  const int64_t lists = blocks.ndim == 2 ? blocks.shape[0] : 1;
  if (blocks.ndim < 1 || blocks.ndim > 2 ||
      (lists != 1 && lists != kv_heads && lists != job.query_heads)) {
    fail("attend: blocks has shape ", shape_text(blocks), " but must be (blocks,), (", kv_heads,
         ", blocks) or (", job.query_heads, ", blocks).");
  }
  const int64_t held = ceil_div(job.segments[0].end, layout_.block_size);
  const int64_t count = blocks.shape[blocks.ndim - 1];
  if (count > held) fail("attend: blocks names ", count, " blocks but the layer holds ", held, ".");
  given_blocks_.clear();
  checks.append_integers("blocks", blocks, given_blocks_);
  for (int64_t list = 0; list < lists; ++list) {
    sort_and_check(std::span(given_blocks_).subspan(list * count, count), held);
  }
  named_.blocks.assign(given_blocks_.begin(), given_blocks_.end());
  named_.lists = static_cast<int>(lists);
}

// Finds an earlier choice whose picks the rule lets this layer use at this length.
const BlockChoice* SparseStep::find_reusable(const SparseState& state, int lists,
                                             int64_t length) const {
  const SparseRule& rule = *rule_;
  const auto serves = [&](int layer, int64_t most_age) {
    const BlockChoice& choice = state.choice(layer);
    return choice.lists == lists && choice.rule == rule && choice.picked_at <= length &&
           length - choice.picked_at <= most_age;
  };
  if (layer_ % rule.layer_step != rule.layer_offset) {
    const int64_t steps = std::max<int64_t>(layer_ - rule.layer_offset, 0) / rule.layer_step;
    const auto choosing_layer = static_cast<int>(rule.layer_offset + steps * rule.layer_step);
    if (serves(choosing_layer, rule.token_step)) return &state.choice(choosing_layer);
    if (layer_ > 0 && serves(layer_ - 1, rule.token_step - 1)) return &state.choice(layer_ - 1);
  }
  // A second query at the length of the choice is that token again, and so picks again.
  const BlockChoice& latest = state.choice(layer_);
  return serves(layer_, rule.token_step - 1) && latest.picked_at < length ? &latest : nullptr;
}

// Applies the rule to one query. Returns null if its budgets cover every block.
const BlockChoice* SparseStep::choose(Contents& contents, const AttendJob& job,
                                      const Segment& segment) {
  const SparseRule& rule = *rule_;
  const int64_t block_size = layout_.block_size;
  const int64_t length = segment.end;
  const int64_t init_blocks = ceil_div(rule.init_tokens, block_size);
  const int64_t picks = ceil_div(rule.pick_tokens, block_size);
  const int64_t first_local = length / block_size - ceil_div(rule.local_tokens, block_size);
  BlockChoice& choice = contents.sparse.choices_[layer_];
  if (init_blocks + picks >= first_local) {
    choice.lists = 0;
    return nullptr;
  }
  const int lists = count_lists(rule.retrieval, job);
  const int64_t list_size = init_blocks + picks + ceil_div(length, block_size) - first_local;
  const int64_t room = lists * (list_size + 1);  // the unfinished block comes and goes
  chosen_blocks_.reserve(room);
  chosen_blocks_.resize(lists * list_size);
  if (std::cmp_less(choice.blocks.capacity(), room)) {
    choice.blocks.reserve(room);
    contents.recount(storage_);
  }

  const BlockChoice* const earlier = find_reusable(contents.sparse, lists, length);
  if (!earlier && picks > 0) {
    KVCacheManager& manager = storage_.manager();
    manager.select({.keys = job.keys,
                    .summaries = manager.planes(layer_).summaries,
                    .candidates = {segment.blocks + init_blocks, segment.blocks + first_local},
                    .q = job.q,
                    .batch = segment.batch,
                    .token = segment.first,
                    .query_heads = job.query_heads,
                    .scale = job.rule.scale,
                    .lists = lists,
                    .count = picks,
                    .picks = chosen_blocks_.data() + init_blocks,
                    .list_stride = list_size});
  }
  for (int index = 0; index < lists; ++index) {
    int32_t* const list = chosen_blocks_.data() + index * list_size;
    std::iota(list, list + init_blocks, 0);
    if (earlier) {
      std::copy_n(earlier->list(index).begin() + init_blocks, picks, list + init_blocks);
    } else {
      // Fresh picks count from the first candidate.
      for (int32_t& pick : std::span(list + init_blocks, picks)) pick += init_blocks;
    }
    std::iota(list + init_blocks + picks, list + list_size, first_local);
  }
  choice.picked_at = earlier ? earlier->picked_at : length;
  choice.blocks = chosen_blocks_;
  choice.lists = lists;
  choice.rule = rule;
  choice.used_at = length;
  return &choice;
}

void SparseStep::add_segments(const AttendJob& job, const Segment& whole,
                              const BlockChoice& choice) {
  static constexpr int32_t kEmptyList = 0;  // a null list would mean all blocks
  const int64_t block_size = layout_.block_size;
  for (int index = 0; index < choice.lists; ++index) {
    const std::span<const int32_t> list = choice.list(index);
    Segment& segment = segments_.emplace_back(whole);
    segment.chosen = list.empty() ? &kEmptyList : list.data();
    const int64_t unfilled = list.empty() ? 0 : (list.back() + 1) * block_size - whole.end;
    segment.end = std::ssize(list) * block_size - std::max<int64_t>(unfilled, 0);
    segment.gap = whole.end - segment.end;
    segment.query_heads = choice.lists > 1 ? job.query_heads / choice.lists : 0;
    segment.first_query_head = index * segment.query_heads;
  }
}

// Gives each narrowed segment a table of just its chosen blocks.
void SparseStep::make_tables() {
  size_t entries = 0;
  for (const Segment& segment : segments_) {
    if (segment.chosen) entries += ceil_div(segment.end, layout_.block_size) + 1;
  }
  if (tables_.size() < entries) tables_.resize(2 * entries);
  int32_t* table = tables_.data();
  for (Segment& segment : segments_) {
    if (!segment.chosen) continue;
    const int64_t count = ceil_div(segment.end, layout_.block_size);
    for (int64_t i = 0; i < count; ++i) table[i] = segment.blocks[segment.chosen[i]];
    segment.blocks = table;
    table += count;
  }
}

std::span<Segment> SparseStep::narrow(Sequences members, const AttendJob& job) {
  segments_.clear();
  for (const Segment& segment : job.segments) {
    const BlockChoice* choice = nullptr;
    if (named_.lists > 0) {
      choice = &named_;
    } else if (segment.count == 1 && !uses_sketches()) {
      choice = choose(members[segment.batch]->contents(), job, segment);
    }
    if (choice) {
      add_segments(job, segment, *choice);
    } else {
      segments_.push_back(segment);
    }
  }
  make_tables();
  return segments_;
}

}  // namespace kvx::core
