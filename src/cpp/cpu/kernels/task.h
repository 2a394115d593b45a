// What the decode and prefill kernels share: their view of a task, and the running softmax.
#pragma once

#include "cpu/kernels/rows.h"

namespace kvx::KVX_ISA {

using cpu::Arena;
using cpu::Cover;
using cpu::Range;

// Heads and rows are counted from the task's first.
struct TaskView {
  TaskView(const AttendJob& job_, const cpu::Task& task_)
      : job(job_),
        task(task_),
        visibility(job_, *task_.segment),
        partial(job_.values.dim),
        heads_per_kv_head(job_.heads_per_kv_head()) {}

  int64_t query(int row) const { return (task.first_row + row) / heads_per_kv_head; }
  int64_t query_head(int head, int row) const {
    return (task.first_head + head) * heads_per_kv_head +
           (task.first_row + row) % heads_per_kv_head;
  }
  QueryRow query_row(int head, int row) const {
    return {static_cast<int>(query(row)), static_cast<int>(query_head(head, row))};
  }
  Range queries(int row, int rows) const { return {query(row), query(row + rows - 1) + 1}; }
  Range query_heads(int head, int heads) const {
    return {(task.first_head + head) * heads_per_kv_head,
            (task.first_head + head + heads) * heads_per_kv_head};
  }
  // None of the task's rows sees a token from this one on.
  int64_t seen_end() const {
    return std::clamp<int64_t>(visibility.limit(query(task.rows - 1)), task.begin, task.end);
  }
  // The task's tokens that any of its rows may see: the sinks, and the rest. Both keep to a grid of
  // `tile` tokens, so that rounding does not depend on which rows share a task.
  std::array<Range, 2> visible_runs(int64_t tile) const {
    const int64_t end = seen_end();
    const int64_t sinks = std::max<int64_t>(visibility.leading_tokens() - task.begin, 0);
    const int64_t sinks_end = std::min(task.begin + round_up(sinks, tile), end);
    const int64_t skipped = visibility.window_start(query(0), query(task.rows - 1)) - task.begin;
    const int64_t start = std::clamp(task.begin + skipped / tile * tile, sinks_end, end);
    return {Range{task.begin, sinks_end}, Range{start, end}};
  }

  std::byte* row_of(const TensorRows& tensor, int head, int row) const {
    QueryPlace place{task.segment->batch, task.segment->first + query(row)};
    if (job.places) place = job.places[place.token];
    return tensor.at(place.batch, place.token, query_head(head, row));
  }
  int64_t partial_offset(int head, int row) const {
    return (int64_t{head} * task.rows + row) * partial.stride;
  }

  // Scaled, balanced against the keys, and rotated as they are.
  void read_query(int head, int row, float* values) const {
    RowConverter(job.q, job.keys.dim).read(row_of(job.q, head, row), job.rule.scale, values);
    if (job.keys.is_centred()) {
      CentredHead(job.keys, task.segment->frame, task.first_head + head)
          .apply_balance<true>(values);
    }
    if (job.keys.rotated) rotate_row(values, job.keys.dim);
  }

  const AttendJob& job;
  const cpu::Task& task;
  const cpu::TileVisibility visibility;
  const cpu::PartialLayout partial;
  const int64_t heads_per_kv_head;
};

// Weights are e^(score - reference). The reference starts at the lowest float, so that it is never
// infinite, and is raised only for a score this far above it, so that sums are seldom rescaled.
inline constexpr float kLowestReference = -FLT_MAX;
inline constexpr float kHeadroom = 8;

// The soft cap of final_score, on whole vectors.
inline void cap_scores(float* scores, int count, float softcap) {
  const float reciprocal = 1 / softcap;
  for (int i = 0; i < count; i += kLanes) {
    store(scores + i, tanh(load(scores + i) * reciprocal) * softcap);
  }
}

KVX_INLINE void prefetch(const std::byte* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at, 0, 2);
}

}  // namespace kvx::KVX_ISA
