// Making a block's anchors, and scoring blocks by them.
#pragma once

#include "cpu/kernels/sketch/encode.h"

namespace kvx::KVX_ISA {

// Returns the next most important of a block's tokens after `previous`, or for -1 the most
// important. Ties go to the earlier token.
inline int64_t next_important(const float* importance, int64_t stride, int64_t tokens,
                              int64_t previous) {
  const auto rank = [&](int64_t token) {
    const float value = importance[token * stride];
    return std::pair(value == value ? -value : INFINITY, token);
  };
  int64_t best = -1;
  for (int64_t token = 0; token < tokens; ++token) {
    if (previous >= 0 && rank(token) <= rank(previous)) continue;
    if (best < 0 || rank(token) < rank(best)) best = token;
  }
  return best;
}

// Makes the anchors of one head of a full block.
inline void summarize(const SummarizeJob& job, int32_t block, int head) {
  if (job.summaries.are_sketches()) return make_sketches(job, block, head);
  const StoredRows& keys = job.keys;
  const Summaries& summaries = job.summaries;
  const Segment segment{.blocks = &block, .frame = job.frame};
  const Anchor kind = summaries.kind;
  const bool extremes = kind == Anchor::kQuest || kind == Anchor::kMax;
  const int64_t size = keys.block_size;
  const int64_t count = extremes || kind == Anchor::kMean ? size : summaries.samples;
  const float* const importance = summaries.importance + (block * size * keys.heads + head);
  const int width = summaries.width;
  RowBuffer key;
  RowBuffer anchors[2];
  float* const first = anchors[0].values;  // the maximum or the mean
  float* const least = anchors[1].values;
  std::fill_n(first, padded(width), extremes ? -INFINITY : 0.0f);
  std::fill_n(least, padded(width), INFINITY);
  for (int64_t i = 0, token = -1; i < count; ++i) {
    token = kind == Anchor::kDynamic ? next_important(importance, keys.heads, size, token)
                                     : i * size / count;
    SlotWalk(keys, segment, token).read(head, key.values);
    for (int c = 0; c < width; c += kLanes) {
      const Floats x = load(key.values + c);
      store(first + c, extremes ? max(x, load(first + c)) : load(first + c) + x / splat(count));
      store(least + c, x < load(least + c) ? x : load(least + c));
    }
  }
  const int64_t anchor_bytes = info(summaries.format).row_bytes(width);
  std::byte* const to = summaries.anchors + block * summaries.block_bytes;
  for (int i = 0; i < summaries.count; ++i) {
    row_codec(summaries.format)
        .encode(anchors[i].values, width, to + (head * summaries.count + i) * anchor_bytes);
  }
}

template <class L>
void score_blocks_as(const cpu::ScoreTask& task) {
  constexpr int kValueBytes = L::kBytes / kGroupValues;
  const Summaries& summaries = task.summaries;
  const int values = summaries.count * summaries.width;  // a multiple of kGroupValues
  const int64_t blocks = std::ssize(task.blocks);
  const int64_t ahead = ceil_div(4096, summaries.block_bytes);  // blocks to prefetch
  for (int64_t b = 0; b < blocks; ++b) {
    const std::byte* anchors = summaries.anchors + task.blocks[b] * summaries.block_bytes;
    const std::byte* next =
        summaries.anchors + task.blocks[std::min(b + ahead, blocks - 1)] * summaries.block_bytes;
    const float* weights = task.weights;
    Floats sums[2] = {};
    for (int head = 0; head < task.heads; ++head) {
      prefetch(next, values * kValueBytes);
      for (int row = 0; row < task.rows; ++row, weights += values) {
        for (int i = 0; i < values; i += kGroupValues) {
          KVX_UNROLL
          for (int part = 0; part < kGroupValues / kLanes; ++part) {
            sums[part % 2] = mul_add(L::decode(anchors + i * kValueBytes, part),
                                     load(weights + i + part * kLanes), sums[part % 2]);
          }
        }
        if (task.adds_heads && head + 1 < task.heads) continue;
        const int list = task.adds_heads ? 0 : head * task.rows + row;
        task.scores[list * task.list_stride + b] = fold_sum(sums[0] + sums[1])[0];
        sums[0] = sums[1] = Floats{};
      }
      anchors += values * kValueBytes;
      next += values * kValueBytes;
    }
  }
}

// Anchors are float16 or float32, whatever the format of their keys.
inline void score_blocks(const cpu::ScoreTask& task) {
  if (task.summaries.format == Format::kFloat16) {
    score_blocks_as<Loads<Float16>>(task);
  } else {
    score_blocks_as<Loads<Float32>>(task);
  }
}

// Lists the places of the scores that may be among the `count` greatest, and returns how many.
// NaN counts as greatest, and becomes infinity. `scores` is padded to whole vectors.
inline int64_t shortlist(float* scores, int64_t size, int64_t count, int32_t* places) {
  std::fill(scores + size, scores + round_up(size, kLanes), -INFINITY);
  // The scores are split into `count` or more sets, and the least of their maxima is the bar. Each
  // set has a score that reaches it, so the `count` greatest scores do too.
  const int64_t sets = round_up(count, kLanes);
  Floats negated_bar = splat(-INFINITY);
  for (int64_t set = 0; set < sets; set += kLanes) {
    Floats greatest = splat(-INFINITY);
    for (int64_t i = set; i < size; i += sets) {
      const Floats x = load(scores + i);
      const Floats clean = x == x ? x : splat(INFINITY);
      store(scores + i, clean);
      greatest = max(clean, greatest);
    }
    negated_bar = max(-greatest, negated_bar);
  }
  const float bar = -fold_max(negated_bar)[0];
  int64_t found = 0;
  for (int64_t first = 0; first < size; first += kLanes) {
    if (!any(load(scores + first) >= bar)) continue;
    for (int64_t i = first; i < std::min(first + kLanes, size); ++i) {
      places[found] = static_cast<int32_t>(i);
      found += scores[i] >= bar;
    }
  }
  return found;
}

}  // namespace kvx::KVX_ISA
