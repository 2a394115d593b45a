#include "cache/sparse/sketch_step.h"

#include <algorithm>

#include "backend/planes.h"
#include "base/arithmetic.h"

namespace kvx::core {
namespace {

// A head that was flat in this many steps in a row skips its sketches for kDenseSteps. Looking at
// them adds up to half to a dense step, so a head that stays flat loses about 3%.
constexpr int kFlatSteps = 2;
constexpr int kDenseSteps = 16;

void note_step(HeadHistory& history, bool is_dense) {
  if (history.dense_steps > 0) {
    --history.dense_steps;
    return;
  }
  history.flat_steps = is_dense ? std::min(history.flat_steps + 1, kFlatSteps) : 0;
  if (history.flat_steps == kFlatSteps) history.dense_steps = kDenseSteps;
}

}  // namespace

std::span<const Segment> SketchStep::attend(Sequences members, int layer, const SparseRule& rule,
                                            const AttendJob& job) {
  dense_segments_.clear();
  dense_segments_.reserve(job.segments.size() * ceil_div(job.keys.heads, 2));
  for (const Segment& segment : job.segments) {
    if (segment.count != 1) {
      dense_segments_.push_back(segment);
      continue;
    }
    SketchHistory& history = history_of(members[segment.batch]->contents(), layer, rule);
    if (can_skip_tokens(layer, rule, segment)) {
      attend_query(history, layer, job, segment);
    } else {
      std::ranges::fill(history.heads, HeadHistory{.tokens_read = segment.end});
      dense_segments_.push_back(segment);
    }
  }
  return dense_segments_;
}

bool SketchStep::can_skip_tokens(int layer, const SparseRule& rule, const Segment& segment) const {
  const int64_t block_size = layout_.block_size;
  // A step lists the slots of its picks in 32 bits.
  const int64_t slots = storage_.blocks(layout_.layers[layer].layer_group).extent() * block_size;
  if (slots > INT32_MAX || rule.threshold == 0) return false;
  const int64_t budget = ceil_div(rule.init_tokens, block_size) +
                         ceil_div(rule.pick_tokens, block_size) +
                         ceil_div(rule.local_tokens, block_size);
  return budget < segment.end / block_size;
}

// What a head did under another rule says little about this one.
SketchHistory& SketchStep::history_of(Contents& contents, int layer, const SparseRule& rule) {
  SketchHistory& history = contents.sparse.sketch_histories_[layer];
  if (history.heads.empty() || history.rule != rule) {
    history.heads.assign(layout_.layers[layer].keys.heads, {});
    history.rule = rule;
    contents.recount(storage_);
  }
  return history;
}

void SketchStep::attend_query(SketchHistory& history, int layer, const AttendJob& job,
                              const Segment& segment) {
  // Beside a dense step from the disk, a look at the sketches costs nothing.
  const bool always_looks = !storage_.is_in_memory(layer, kKeys);
  heads_.clear();
  for (const HeadHistory& head : history.heads) {
    heads_.push_back({.is_dense = head.dense_steps > 0 && !always_looks, .tokens_read = 0});
  }
  if (!std::ranges::all_of(heads_, &SketchedHead::is_dense)) {
    KVCacheManager& manager = storage_.manager();
    manager.attend_by_sketches(
        layer, {job, segment, manager.planes(layer).summaries, history.rule, heads_});
  }
  for (size_t head = 0; head < heads_.size(); ++head) {
    const bool is_dense = heads_[head].is_dense;
    history.heads[head].tokens_read = is_dense ? segment.end : heads_[head].tokens_read;
    note_step(history.heads[head], is_dense);
  }
  leave_dense_heads(job, segment);
}

// Neighbours share a segment, as their rows lie together.
void SketchStep::leave_dense_heads(const AttendJob& job, const Segment& segment) {
  const int heads = job.keys.heads;
  for (int first = 0; first < heads; ++first) {
    if (!heads_[first].is_dense) continue;
    int end = first + 1;
    while (end < heads && heads_[end].is_dense) ++end;
    Segment& part = dense_segments_.emplace_back(segment);
    if (end - first == heads) return;
    part.first_query_head = first * job.heads_per_kv_head();
    part.query_heads = (end - first) * job.heads_per_kv_head();
    first = end;
  }
}

}  // namespace kvx::core
