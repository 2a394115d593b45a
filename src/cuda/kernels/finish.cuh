// From partial results to outputs.
#pragma once

#include "cuda/kernels/segment_view.cuh"

namespace kvx::cuda {

// The sums are weighted relative to the reference score.
struct Softmax {
  float reference, total;
};

KVX_INLINE void scale_row(float* row, int dim, float factor) {
  for (int i = lane_index(); i < dim; i += kWarp) row[i] *= factor;
}

KVX_INLINE void add_row(float* sums, int dim, const float* row, float weight) {
  for (int i = lane_index(); i < dim; i += kWarp) sums[i] = fmaf(row[i], weight, sums[i]);
}

// Adds a score whose values are yet to come, and returns its weight.
KVX_INLINE float absorb(Softmax& state, float* sums, int dim, float score) {
  const float raised = fmaxf(state.reference, score);
  const float weight = softmax_exp(score - raised);
  const float keep = softmax_exp(state.reference - raised);
  scale_row(sums, dim, keep);
  state = {raised, state.total * keep + weight};
  return weight;
}

KVX_INLINE Softmax merge_parts(const float* first, int64_t stride, int parts, int dim,
                               float* sums) {
  const int lane = lane_index();
  const float* const tails = first + padded(dim);
  float reference = -FLT_MAX;
  float total = 0.0f;
  for (int part = lane; part < parts; part += kWarp) {
    reference = fmaxf(reference, tails[part * stride]);
  }
  reference = max_of_lanes(reference);
  clear_row(sums, dim);
  // It takes four values and four parts at a time, since the loads' latency is what costs.
  for (int slab = 0; slab < dim; slab += 4 * kWarp) {
    float lane_sums[4] = {};
    total = 0.0f;
    KVX_UNROLL_4
    for (int part = 0; part < parts; ++part) {
      const float weight = softmax_exp(tails[part * stride] - reference);
      total = fmaf(tails[part * stride + 1], weight, total);
      KVX_UNROLL
      for (int j = 0; j < 4; ++j) {
        lane_sums[j] = fmaf(first[part * stride + lesser(slab + j * kWarp + lane, dim - 1)], weight,
                            lane_sums[j]);
      }
    }
    KVX_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (slab + j * kWarp + lane < dim) sums[slab + j * kWarp + lane] = lane_sums[j];
    }
  }
  return {reference, total};
}

// Attends for one row token by token, and reads no value that is hidden from it.
KVX_INLINE Softmax attend_slowly(const AttendArguments& job, const PackedSegment& segment,
                                 QueryRow row, float* sums, float* query, float* buffer) {
  const SegmentView view(job, segment);
  const Reach reach = view.reach(row.query, row.query);
  Softmax state{-FLT_MAX, 0.0f};
  view.read_query(row, query);
  clear_row(sums, job.values.dim);
  for (int place = 0; place < reach.visible; ++place) {
    const int token = token_in(reach, place);
    const float term = view.term(row, token);
    if (term == -INFINITY) continue;
    const Slot slot = slot_of(job.tables, segment.first_block, token);
    decode_row(job.keys, frame_of(job.tables, segment), slot, view.kv_head(), buffer);
    float product = 0.0f;
    for (int i = lane_index(); i < job.keys.dim; i += kWarp) {
      product = fmaf(buffer[i], query[i], product);
    }
    const float weight =
        absorb(state, sums, job.values.dim, final_score(job.rule, sum_of_lanes(product), term));
    decode_row(job.values, frame_of(job.tables, segment), slot, view.kv_head(), buffer);
    add_row(sums, job.values.dim, buffer, weight);
  }
  return state;
}

// A block takes one row. Its warps, one or kWarps, share the parts, and the first does the rest.
KVX_KERNEL(finish, AttendArguments, 1) {
  const int first_task = job.units[blockIdx.x];
  const int dim = job.values.dim;
  const Task task = job.tasks[first_task];
  const PackedSegment& segment = job.tables.segments[task.segment];
  const SegmentView view(job, segment);
  if (task.first_row + blockIdx.z >= view.rows()) return;
  const QueryRow row = view.query_row(task.first_row + blockIdx.z);
  const int widest = padded(greater(dim, job.keys.dim));
  const int stride = partial_stride(dim);
  float* const sums = reinterpret_cast<float*>(shared_memory());
  float* const buffer = sums + widest;

  const int64_t head_floats = int64_t{job.unit_rows} * partial_stride(dim);
  const float* const first = job.partials +
                             (int64_t{first_task} * job.heads + blockIdx.y) * head_floats +
                             blockIdx.z * partial_stride(dim);
  const int64_t part_floats = job.heads * head_floats;
  Softmax state;
  if (blockDim.x == kWarp) {
    state = merge_parts(first, part_floats, task.parts, dim, sums);
  } else {
    float* const all = sums + 3 * widest;
    float* const warp_sums = all + warp_index() * stride;
    state = merge_parts(first + warp_index() * part_floats, kWarps * part_floats,
                        (task.parts - warp_index() + kWarps - 1) / kWarps, dim, warp_sums);
    if (lane_index() == 0) {
      warp_sums[padded(dim)] = state.reference;
      warp_sums[padded(dim) + 1] = state.total;
    }
    __syncthreads();
    if (warp_index() > 0) return;
    state = merge_parts(all, stride, kWarps, dim, sums);
  }

  // The fast kernels give a hidden token the weight 0, and 0 times NaN is NaN. They also make NaN
  // of an infinite code. Redoing such a row costs nothing while all values are finite.
  bool spoiled = false;
  for (int i = lane_index(); i < dim; i += kWarp) spoiled |= !(fabsf(sums[i]) <= FLT_MAX);
  if (__any_sync(kAllLanes, spoiled)) {
    state = attend_slowly(job, segment, row, sums, buffer + widest, buffer);
  }

  if (job.sink_logits.type != kAbsent) {
    const float sink = load_number(row_at(job.sink_logits, 0, 0, row.head), job.sink_logits.type);
    absorb(state, sums, dim, sink_score(sink));
  }
  const bool has_prior = job.prior_lse.type != kAbsent;
  const float prior = has_prior ? load<float>(view.row_of(job.prior_lse, row)) : -INFINITY;
  const float prior_weight = has_prior ? absorb(state, sums, dim, prior) : 0.0f;
  if (segment.is_broken) state.total = NAN;
  const float reciprocal = state.total == 0.0f ? 0.0f : 1.0f / state.total;
  scale_row(sums, dim, reciprocal);
  if (job.values.rotated) rotate_row(sums, dim);
  if (prior != -INFINITY) {
    read_row(view.row_of(job.prior_out, row), job.prior_out.dim_stride, kF32, dim, buffer);
    add_row(sums, dim, buffer, prior_weight * reciprocal);
  }
  write_row(view.row_of(job.out, row), job.out.dim_stride, job.out.type, dim, sums);
  if (lane_index() == 0 && job.lse.type != kAbsent) {
    store(view.row_of(job.lse, row), state.reference + logf(state.total));
  }
}

KVX_KERNEL(merge_results, MergeArguments, 4) {
  const int64_t row = warp_of_grid();
  if (row >= job.rows) return;
  const auto at = [&](const TensorArgument& rows) {
    return row_at(rows, row / job.heads / job.tokens, row / job.heads % job.tokens,
                  row % job.heads);
  };
  float* const sums = warp_rows(job.dim);
  clear_row(sums, job.dim);
  Softmax state{-FLT_MAX, 0.0f};
  for (int part = 0; part < job.count; ++part) {
    const TensorArgument& out = job.parts[2 * part];
    const TensorArgument& lse = job.parts[2 * part + 1];
    const float score = load_number(at(lse), lse.type);
    if (score == -INFINITY) continue;  // its output may be anything
    const float weight = absorb(state, sums, job.dim, score);
    for (int i = lane_index(); i < job.dim; i += kWarp) {
      sums[i] = fmaf(load_number(at(out) + i * out.dim_stride, out.type), weight, sums[i]);
    }
  }
  scale_row(sums, job.dim, state.total == 0.0f ? 0.0f : 1.0f / state.total);
  write_row(at(job.out), job.out.dim_stride, job.out.type, job.dim, sums);
  if (lane_index() == 0) store(at(job.lse), state.reference + logf(state.total));
}

}  // namespace kvx::cuda
