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

// With no weight at all, the result is 0.
inline void normalize_row(float* sums, float total, int count) {
  const float reciprocal = total == 0 ? 0 : 1 / total;
  for (int i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) * reciprocal);
}

// One row's partial, token by token, reading no value that is hidden from it.
inline void attend_row(const TaskView& view, int head, int row, float* result) {
  const AttendJob& job = view.job;
  RowBuffer query, buffer;
  view.read_query(head, row, query.values);
  std::fill_n(result, view.partial.reference, 0.0f);
  float reference = kLowestReference;
  float total = 0;
  for (const Range run : view.visible_runs(1)) {
    SlotWalk key(job.keys, *view.task.segment, run.begin);
    SlotWalk value(job.values, *view.task.segment, run.begin);
    for (int64_t token = run.begin; token < run.end; ++token, key.advance(), value.advance()) {
      const float term = view.visibility.term(view.query_row(head, row), token);
      if (term == -INFINITY) continue;
      key.decode(view.task.first_head + head, buffer.values);
      Floats dot{};
      for (int i = 0; i < job.keys.dim; i += kLanes) {
        dot = mul_add(load(query.values + i), load(buffer.values + i), dot);
      }
      dot = fold_sum(dot);
      if (job.rule.softcap > 0) dot = tanh(dot / job.rule.softcap) * job.rule.softcap;
      const float score = add_term(dot[0], term);
      const float raised = std::max(reference, score);
      const float keep = exp(splat(reference - raised))[0];
      const float weight = exp(splat(score - raised))[0];
      value.decode(view.task.first_head + head, buffer.values);
      mix_row(result, keep, buffer.values, weight, view.partial.reference);
      reference = raised;
      total = total * keep + weight;
    }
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
      if (is_requested(view.task.interruption)) return;
      attend_row(view, head, row, result);
    }
  }
}

inline void finish_row(const TaskView& view, int head, int row, const float* partials, int parts) {
  const AttendJob& job = view.job;
  const cpu::PartialLayout& layout = view.partial;
  const int64_t part_stride = view.partial_offset(view.task.heads, 0);
  const float* const first = partials + view.partial_offset(head, row);
  const TensorRows& sinks = job.sink_logits;
  float sink = -INFINITY;
  if (sinks.data) {
    sink = sink_score(load_number(sinks.at(0, 0, view.query_head(head, row)), sinks.dtype));
  }
  const float prior =
      job.prior_lse.data ? load<float>(view.row_of(job.prior_lse, head, row)) : -INFINITY;
  float reference = std::max({kLowestReference, sink, prior});
  for (int part = 0; part < parts; ++part) {
    reference = std::max(reference, first[part * part_stride + layout.reference]);
  }
  RowBuffer buffer;
  float* const out = buffer.values;
  std::fill_n(out, padded(job.values.dim), 0.0f);
  const float prior_weight = exp(splat(prior - reference))[0];
  float total = exp(splat(sink - reference))[0] + prior_weight;
  for (int part = 0; part < parts; ++part) {
    const float* const result = first + part * part_stride;
    const float weight = exp(splat(result[layout.reference] - reference))[0];
    total += weight * result[layout.total];
    mix_row(out, 1, result, weight, layout.reference);
  }
  normalize_row(out, total, job.values.dim);
  if (job.values.rotated) rotate_row(out, job.values.dim);
  if (prior != -INFINITY) {
    RowBuffer other;
    RowConverter(job.prior_out, job.values.dim)
        .read(view.row_of(job.prior_out, head, row), 1, other.values);
    mix_row(out, 1, other.values, total == 0 ? 0 : prior_weight / total, job.values.dim);
  }
  RowConverter(job.out, job.values.dim).write(out, view.row_of(job.out, head, row));
  if (job.lse.data) store(view.row_of(job.lse, head, row), reference + std::log(total));
}

inline void finish(const AttendJob& job, const cpu::Task& task, const float* partials, int parts) {
  const TaskView view(job, task);
  for (int head = 0; head < task.heads; ++head) {
    for (int row = 0; row < task.rows; ++row) {
      // A head's rows lie too far apart for the hardware to fetch them ahead.
      if (const int ahead = row + 8; ahead < task.rows) {
        for (const TensorRows* tensor : {&job.out, &job.prior_out}) {
          if (!tensor->data) continue;
          prefetch(view.row_of(*tensor, head, ahead), job.values.dim * tensor->dtype.bytes());
        }
      }
      finish_row(view, head, row, partials, parts);
    }
  }
}

inline void merge(const MergeJob& job, int64_t batch, int64_t token, int64_t head) {
  float reference = kLowestReference;
  float total = 0;
  for (const TensorRows& lse : job.lses) {
    reference = std::max(reference, load_number(lse.at(batch, token, head), lse.dtype));
  }
  RowBuffer out, part;
  std::fill_n(out.values, padded(job.dim), 0.0f);
  for (size_t i = 0; i < job.outs.size(); ++i) {
    const float lse = load_number(job.lses[i].at(batch, token, head), job.lses[i].dtype);
    if (lse == -INFINITY) continue;  // its output may be anything
    const float weight = exp(splat(lse - reference))[0];
    RowConverter(job.outs[i], job.dim).read(job.outs[i].at(batch, token, head), 1, part.values);
    mix_row(out.values, 1, part.values, weight, job.dim);
    total += weight;
  }
  normalize_row(out.values, total, job.dim);
  RowConverter(job.out, job.dim).write(out.values, job.out.at(batch, token, head));
  store(job.lse.at(batch, token, head), reference + std::log(total));
}

}  // namespace kvx::KVX_ISA
