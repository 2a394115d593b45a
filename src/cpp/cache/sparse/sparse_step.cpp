#include "cache/sparse/sparse_step.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/limits.h"
#include "base/message.h"

namespace kvx::core {

void check_summarized(const char* operation, const CacheState& cache, int layer) {
  if (cache.layout.layers[layer].summaries.count > 0) return;
  if (cache.layout.sparse) {
    fail(operation, ": layer ", layer, " has a window, and so no anchors or importance.");
  }
  fail(operation, ": the cache keeps no anchors or importance. Build it with sparse=kvx.Sparse().");
}

void refresh_anchors(CacheState& cache, const Contents& contents, int layer, int64_t start,
                     int64_t stop, int64_t length) {
  const LayerLayout& layout = cache.layout.layers[layer];
  const int64_t size = cache.layout.block_size;
  const int64_t first = start / size, end = std::min(ceil_div(stop, size), length / size);
  if (layout.summaries.count == 0 || start >= stop || first >= end) return;
  const int32_t* const blocks = contents.tables[layout.group].data();
  const LayerPlanes planes = cache.storage.manager().planes(layer);
  cache.storage.manager().summarize(
      {planes.keys, planes.summaries, {blocks + first, blocks + end}});
}

void zero_importance(CacheState& cache, const Contents& contents, int layer, int64_t start,
                     int64_t stop) {
  const LayerLayout& layout = cache.layout.layers[layer];
  if (layout.summaries.count == 0) return;
  contents.for_runs(layout.group, start, stop, [&](int64_t slot, int64_t count) {
    cache.storage.manager().zero_importance(layer, slot, count);
  });
}

SparseStep::SparseStep(CacheState& cache, Sequences members, int layer, const Checks& checks,
                       const AttendOptions& options, const AttendJob& job, bool batched)
    : cache_(cache), members_(members), layer_(layer) {
  if (options.dense + options.sparse.has_value() + (options.blocks != nullptr) > 1) {
    fail("attend: blocks and sparse each say which blocks to see. Pass one of them.");
  }
  if (options.importance || (options.sparse && !cache.layout.sparse)) {
    check_summarized("attend", cache, layer);
  }
  if (options.sparse) check_rule("attend", *options.sparse, std::ssize(cache.layout.layers));
  if (options.blocks) {
    take_named(checks, *options.blocks, job, batched);
  } else if (!options.dense && cache.layout.layers[layer].summaries.count > 0) {
    rule_ = options.sparse.value_or(cache.layout.sparse->rule);
  }
}

void SparseStep::take_named(const Checks& checks, const Tensor& blocks, const AttendJob& job,
                            bool batched) {
  if (batched || job.segments[0].count != 1 || job.rule.window) {
    fail("attend: blocks is for one query of one sequence, on a layer without a window.",
         " Use a mask otherwise.");
  }
  const int kv_heads = cache_.layout.layers[layer_].keys.heads;
  const int64_t lists = blocks.ndim == 2 ? blocks.shape[0] : 1;
  if (blocks.ndim < 1 || blocks.ndim > 2 ||
      (lists != 1 && lists != kv_heads && lists != job.query_heads)) {
    fail("attend: blocks has shape ", shape_text(blocks), " but must be (blocks,), (", kv_heads,
         ", blocks) or (", job.query_heads, ", blocks).");
  }
  const int64_t held = ceil_div(job.segments[0].end, cache_.layout.block_size);
  const int64_t count = blocks.shape[blocks.ndim - 1];
  if (count > held) fail("attend: blocks names ", count, " blocks but the layer holds ", held, ".");
  std::vector<int64_t>& named = cache_.scratch.named_blocks;
  named.clear();
  checks.append_integers("blocks", blocks, named);
  for (auto list = named.begin(); list != named.end(); list += count) {
    std::sort(list, list + count);
    if (list[0] < 0 || list[count - 1] >= held) {
      fail<std::out_of_range>("attend: blocks holds ", list[0] < 0 ? list[0] : list[count - 1],
                              " but the layer has blocks 0 to ", held - 1, ".");
    }
    if (const auto twice = std::adjacent_find(list, list + count); twice != list + count) {
      fail("attend: blocks holds ", *twice, " twice. Name each block once.");
    }
  }
  cache_.scratch.named_choice.blocks.assign(named.begin(), named.end());
  cache_.scratch.named_choice.lists = named_lists_ = static_cast<int>(lists);
}

const Choice* SparseStep::reusable(const Contents& contents, int lists, int64_t length) const {
  const SparseRule& rule = *rule_;
  const auto serves = [&](int64_t layer, int64_t most_age) {
    const Choice& choice = contents.choices[layer];
    return choice.lists == lists && choice.rule == rule && choice.picked_at <= length &&
           length - choice.picked_at <= most_age;
  };
  if (layer_ % rule.layer_step != rule.layer_offset) {
    const int64_t ahead = std::max<int64_t>(layer_ - rule.layer_offset, 0);
    const int64_t chooser = rule.layer_offset + ahead / rule.layer_step * rule.layer_step;
    if (serves(chooser, rule.token_step)) return &contents.choices[chooser];
    if (layer_ > 0 && serves(layer_ - 1, rule.token_step - 1)) return &contents.choices[layer_ - 1];
  }
  // A second query at the length of the choice is that token again, and so is due.
  const Choice& own = contents.choices[layer_];
  return serves(layer_, rule.token_step - 1) && own.picked_at < length ? &own : nullptr;
}

const Choice* SparseStep::choose(const AttendJob& job, const Segment& segment) {
  const SparseRule& rule = *rule_;
  const int64_t size = cache_.layout.block_size, length = segment.end;
  const int64_t first = ceil_div(rule.init_tokens, size), picks = ceil_div(rule.pick_tokens, size);
  const int64_t local = length / size - ceil_div(rule.local_tokens, size);
  Contents& contents = members_[segment.batch]->contents;
  Choice& choice = contents.choices[layer_];
  if (first + picks >= local) {
    choice.lists = 0;
    return nullptr;
  }
  const int lists = rule.retrieval == Retrieval::kLayer    ? 1
                    : rule.retrieval == Retrieval::kKvHead ? job.keys.heads
                                                           : job.query_heads;
  const int64_t each = first + picks + ceil_div(length, size) - local;
  std::vector<int32_t>& blocks = cache_.scratch.named_choice.blocks;
  blocks.reserve(lists * (each + 1));  // the unfinished block comes and goes
  blocks.resize(lists * each);
  choice.blocks.reserve(lists * (each + 1));
  const Choice* const earlier = reusable(contents, lists, length);
  if (!earlier && picks > 0) {
    KVCacheManager& manager = cache_.storage.manager();
    manager.select({job.keys,
                    manager.planes(layer_).summaries,
                    {segment.blocks + first, segment.blocks + local},
                    job.q,
                    segment.batch,
                    segment.first,
                    job.query_heads,
                    job.rule.scale,
                    lists,
                    picks,
                    blocks.data() + first,
                    each});
  }
  for (int list = 0; list < lists; ++list) {
    int32_t* const own = blocks.data() + list * each;
    std::iota(own, own + first, 0);
    for (int64_t i = first; i < first + picks; ++i) {
      own[i] = earlier ? earlier->blocks[list * earlier->per_list() + i] : own[i] + first;
    }
    std::iota(own + first + picks, own + each, local);
  }
  choice.picked_at = earlier ? earlier->picked_at : length;
  choice.blocks = blocks;
  choice.lists = lists;
  choice.rule = rule;
  choice.used_at = length;
  return &choice;
}

std::span<Segment> SparseStep::narrow(const AttendJob& job) {
  std::vector<Segment>& narrowed = cache_.scratch.sparse_segments;
  std::vector<int32_t>& tables = cache_.scratch.sparse_tables;
  const int64_t size = cache_.layout.block_size;
  narrowed.clear();
  size_t entries = 0;
  for (const Segment& segment : job.segments) {
    const Choice* const choice = named_lists_         ? &cache_.scratch.named_choice
                                 : segment.count == 1 ? choose(job, segment)
                                                      : nullptr;
    if (!choice) narrowed.push_back(segment);
    for (int list = 0; choice && list < choice->lists; ++list) {
      static constexpr int32_t kNone = 0;
      const int64_t count = choice->per_list();
      Segment& own = narrowed.emplace_back(segment);
      own.chosen = count ? choice->blocks.data() + list * count : &kNone;
      const int64_t unfilled = count ? (own.chosen[count - 1] + 1) * size - segment.end : 0;
      own.end = count * size - std::max<int64_t>(unfilled, 0);
      own.gap = segment.end - own.end;
      own.query_heads = choice->lists > 1 ? job.query_heads / choice->lists : 0;
      own.first_query_head = list * own.query_heads;
      entries += count + 1;
    }
  }
  if (tables.size() < entries) tables.resize(2 * entries);
  int32_t* table = tables.data();
  for (Segment& own : narrowed) {
    if (!own.chosen) continue;
    const int64_t count = ceil_div(own.end, size);
    for (int64_t i = 0; i < count; ++i) table[i] = own.blocks[own.chosen[i]];
    own.blocks = std::exchange(table, table + count);
  }
  return narrowed;
}

}  // namespace kvx::core
