// From partial results to outputs.
#pragma once

#include "cpu/kernels/task.h"

namespace kvx::KVX_ISA {

// sums = sums * keep + values * weight
inline void mix_row(float* sums, float keep, const float* values, float weight, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(sums + i, mul_add(load(values + i), splat(weight), load(sums + i) * keep));
  }
}

// One row's partial, token by token, reading no value that is hidden from it.
inline void attend_row(const TaskView& view, int head, int row, float* result) {
  const AttendJob& job = view.job;
  RowBuffer query, buffer;
  view.read_query(head, row, query.values);
  std::fill_n(result, view.partial.reference, 0.0f);
  float reference = kLowestReference, total = 0;
  const int64_t end = std::min(view.task.end, view.visibility.limit(view.query(row)));
  SlotWalk key(job.keys, view.task.segment->blocks, view.task.begin);
  SlotWalk value(job.values, view.task.segment->blocks, view.task.begin);
  for (int64_t token = view.task.begin; token < end; ++token, key.advance(), value.advance()) {
    key.decode(view.task.first_head + head, buffer.values);
    Floats dot{};
    for (int i = 0; i < job.keys.dim; i += kLanes) {
      dot = mul_add(load(query.values + i), load(buffer.values + i), dot);
    }
    float score[kLanes];
    store(score, fold_sum(dot));
    if (job.softcap > 0) cap_scores(score, 1, job.softcap);
    view.visibility.apply(view.query(row), view.query_head(head, row), {token, token + 1}, score,
                          1);
    if (score[0] == -INFINITY) continue;
    const float raised = std::max(reference, score[0]);
    const float keep = exp(splat(reference - raised))[0], weight = exp(splat(score[0] - raised))[0];
    value.decode(view.task.first_head + head, buffer.values);
    mix_row(result, keep, buffer.values, weight, view.partial.reference);
    reference = raised;
    total = total * keep + weight;
  }
  result[view.partial.reference] = reference;
  result[view.partial.total] = total;
}

// The fast kernels give a hidden token the weight 0, and 0 times NaN is NaN. This redoes the rows
// that such a token may have spoiled, so it costs nothing while all values are finite.
inline void repair_rows(const TaskView& view, float* partials) {
  for (int head = 0; head < view.task.heads; ++head) {
    for (int row = 0; row < view.task.rows; ++row) {
      float* const result = partials + view.partial_offset(head, row);
      if (std::isfinite(greatest_magnitude(result, view.partial.reference))) continue;
      attend_row(view, head, row, result);
    }
  }
}

inline void finish_row(const TaskView& view, int head, int row, const float* partials, int parts) {
  const AttendJob& job = view.job;
  const cpu::PartialLayout& layout = view.partial;
  const int64_t part_stride = view.partial_offset(view.task.heads, 0);
  const float* const first = partials + view.partial_offset(head, row);
  const Rows& sinks = job.sink_logits;
  const float sink = sinks.data
                         ? cpu::load_number(sinks.at(0, 0, view.query_head(head, row)), sinks.dtype)
                         : -INFINITY;

  float reference = std::max(kLowestReference, sink);
  for (int part = 0; part < parts; ++part) {
    reference = std::max(reference, first[part * part_stride + layout.reference]);
  }
  RowBuffer buffer;
  float* const out = buffer.values;
  std::fill_n(out, padded(job.values.dim), 0.0f);
  float total = exp(splat(sink - reference))[0];
  for (int part = 0; part < parts; ++part) {
    const float* const result = first + part * part_stride;
    const float weight = exp(splat(result[layout.reference] - reference))[0];
    total += weight * result[layout.total];
    mix_row(out, 1, result, weight, layout.reference);
  }
  const float reciprocal = total == 0 ? 0 : 1 / total;
  for (int i = 0; i < job.values.dim; i += kLanes) store(out + i, load(out + i) * reciprocal);
  if (job.values.rotated) rotate_row(out, job.values.dim);
  TensorRows(job.out, job.values.dim).write(out, view.row_of(job.out, head, row));
  if (job.lse.data) store(view.row_of(job.lse, head, row), reference + std::log(total));
}

inline void finish(const AttendJob& job, const cpu::Task& task, const float* partials, int parts) {
  const TaskView view(job, task);
  for (int head = 0; head < task.heads; ++head) {
    for (int row = 0; row < task.rows; ++row) finish_row(view, head, row, partials, parts);
  }
}

}  // namespace kvx::KVX_ISA
