// From partial results to outputs.
#pragma once

#include "cuda/kernels/task_view.cuh"

namespace kvx::cuda {

// The sums are weighted relative to the reference score.
struct Softmax {
  float reference, total;
};

KVX_INLINE void scale_row(float* row, int dim, float factor) {
  KVX_NO_UNROLL
  for (int i = lane_index(); i < dim; i += kWarp) row[i] *= factor;
}

KVX_INLINE void add_row(float* sums, int dim, const float* row, float weight) {
  KVX_NO_UNROLL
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

// A partial result has this total if its kernel has already written the row's output.
inline constexpr float kWrittenTotal = -1.0f;

KVX_INLINE float2 tail_of(const float* partial, int dim) {
  return load<float2>(partial + padded(dim));
}

// Merges partial results that are `stride` floats apart into `sums`, which may be in any memory. It
// loads `AtOnce` of them together, since the loads' latency is what costs.
template <int AtOnce>
KVX_INLINE Softmax merge_parts(const float* first, int64_t stride, int parts, int dim,
                               float* sums) {
  Softmax state;
  KVX_NO_UNROLL
  for (int slab = 0; slab < padded(dim); slab += 4 * kWarp) {
    const int i = lesser(slab + 4 * lane_index(), padded(dim) - 4);
    state = {-FLT_MAX, 0.0f};
    float4 merged = {};
    KVX_NO_UNROLL
    for (int done = 0; done < parts; done += AtOnce) {
      float4 values[AtOnce];
      float2 tails[AtOnce];
      float raised = state.reference;
      KVX_UNROLL
      for (int j = 0; j < AtOnce; ++j) {
        const float* const partial = first + lesser(done + j, parts - 1) * stride;
        values[j] = load<float4>(partial + i);
        tails[j] = tail_of(partial, dim);
        raised = fmaxf(raised, tails[j].x);
      }
      const float keep = softmax_exp(state.reference - raised);
      state = {raised, state.total * keep};
      merged = {merged.x * keep, merged.y * keep, merged.z * keep, merged.w * keep};
      KVX_UNROLL
      for (int j = 0; j < AtOnce; ++j) {
        const float weight = done + j < parts ? softmax_exp(tails[j].x - raised) : 0.0f;
        state.total = fmaf(tails[j].y, weight, state.total);
        merged = {fmaf(values[j].x, weight, merged.x), fmaf(values[j].y, weight, merged.y),
                  fmaf(values[j].z, weight, merged.z), fmaf(values[j].w, weight, merged.w)};
      }
    }
    if (i != slab + 4 * lane_index()) continue;
    store(sums + i, float4{i < dim ? merged.x : 0.0f, i + 1 < dim ? merged.y : 0.0f,
                           i + 2 < dim ? merged.z : 0.0f, i + 3 < dim ? merged.w : 0.0f});
  }
  __syncwarp();  // From here on, each lane has other values of the row.
  return state;
}

// Attends for one row token by token, and reads no value that is hidden from it.
KVX_INLINE Softmax attend_slowly(const SegmentView& view, QueryRow row, float* sums, float* query,
                                 float* buffer) {
  const AttendArguments& job = view.job;
  const Reach reach = view.reach(row.query, row.query);
  Softmax state{-FLT_MAX, 0.0f};
  view.read_query(row, query);
  clear_row(sums, job.values.dim);
  for (int place = 0; place < reach.visible; ++place) {
    const int token = token_in(reach, place);
    const float term = view.term(row, token);
    if (term == -INFINITY) continue;
    const Slot slot = view.slot_of_token(token);
    decode_row(job.keys, view.frame(), slot, view.kv_head(), buffer);
    float product = 0.0f;
    KVX_NO_UNROLL
    for (int i = lane_index(); i < job.keys.dim; i += kWarp) {
      product = fmaf(buffer[i], query[i], product);
    }
    const float weight =
        absorb(state, sums, job.values.dim, final_score(job.rule, sum_of_lanes(product), term));
    decode_row(job.values, view.frame(), slot, view.kv_head(), buffer);
    add_row(sums, job.values.dim, buffer, weight);
  }
  return state;
}

KVX_INLINE bool is_finite_row(const float* row, int dim) {
  bool is_spoiled = false;
  KVX_NO_UNROLL
  for (int i = lane_index(); i < dim; i += kWarp) is_spoiled |= !(fabsf(row[i]) <= FLT_MAX);
  return !__any_sync(kAllLanes, is_spoiled);
}

KVX_INLINE float reciprocal_of(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }

// One KV head of one unit, once all its tasks are done. Each warp finishes rows of its own.
template <int AtOnce>
class Finisher {
 public:
  KVX_INLINE Finisher(const WaveArguments& wave, int first_task, const Task& task)
      : wave_(wave),
        job_(wave.sources[kStored]),
        task_(task),
        first_task_(first_task),
        view_(view_of(kStored)),
        dim_(job_.values.dim),
        sums_(reinterpret_cast<float*>(shared_memory()) +
              warp_index() * finishing_floats(job_.keys.dim, dim_)),
        other_(sums_ + padded(dim_)) {}

  KVX_INLINE bool is_written(int index) const {
    return tail_of(partial(0, index), dim_).y == kWrittenTotal;
  }

  KVX_INLINE void finish(int index) const {
    const QueryRow row = view_.row_in(task_, index);
    Softmax state;
    // This is the result over other tokens, whose sums are in `other_`.
    Softmax prior{-INFINITY, 0.0f};
    KVX_NO_UNROLL
    for (int source = task_.parts[kCopies] ? kCopies : kStored; source >= kStored; --source) {
      state = merge(source, index, row, source == kCopies ? other_ : sums_);
      if (source == kCopies) prior = state;
    }
    if (job_.prior_lse.type != kAbsent) prior = read_prior(row);

    if (job_.sink_logits.type != kAbsent) {
      const uint8_t* const sink = row_at(job_.sink_logits, 0, 0, row.head);
      absorb(state, sums_, dim_, sink_score(load_number(sink, job_.sink_logits.type)));
    }
    float prior_weight = 0.0f;
    if (prior.total != 0.0f) {
      const float raised = fmaxf(state.reference, prior.reference);
      const float keep = softmax_exp(state.reference - raised);
      prior_weight = softmax_exp(prior.reference - raised);
      state = {raised, state.total * keep + prior.total * prior_weight};
      scale_row(sums_, dim_, keep);
    }
    if (view_.segment.is_broken) state.total = NAN;
    const float reciprocal = reciprocal_of(state.total);
    scale_row(sums_, dim_, reciprocal);
    if (job_.values.rotated) rotate_row(sums_, dim_);
    if (prior.total != 0.0f) add_row(sums_, dim_, other_, prior_weight * reciprocal);
    write_row(view_.row_of(job_.out, row), job_.out.dim_stride, job_.out.type, dim_, sums_);
    if (lane_index() == 0 && job_.lse.type != kAbsent) {
      store(view_.row_of(job_.lse, row), state.reference + logf(state.total));
    }
    __syncwarp();  // The next row's merge overwrites what other lanes have read.
  }

 private:
  KVX_INLINE SegmentView view_of(int source) const {
    const AttendArguments& job = wave_.sources[source];
    return {job, job.tables.segments[task_.segment], head_of_block(wave_)};
  }
  KVX_INLINE const float* partial(int part, int index) const {
    return partial_at(wave_, first_task_ + part, head_of_block(wave_), index);
  }

  KVX_INLINE Softmax merge(int source, int index, QueryRow row, float* sums) const {
    const int first_part = source == kCopies ? task_.parts[kStored] : 0;
    const int parts = source == kCopies ? task_.parts[kCopies] : task_.parts[kStored];
    const int64_t stride = partial(1, 0) - partial(0, 0);
    const Softmax state =
        merge_parts<AtOnce>(partial(first_part, index), stride, parts, dim_, sums);
    // The kernels give a hidden token the weight 0, and 0 times NaN is NaN. They also make NaN of
    // an infinite code. Redoing such a row costs nothing while all values are finite.
    if (is_finite_row(sums, dim_)) return state;
    note_redone_row();
    float* const query = other_ + padded(dim_);
    return attend_slowly(view_of(source), row, sums, query, query + padded(job_.keys.dim));
  }

  KVX_INLINE Softmax read_prior(QueryRow row) const {
    const float lse = load<float>(view_.row_of(job_.prior_lse, row));
    if (lse == -INFINITY) return {lse, 0.0f};
    read_row(view_.row_of(job_.prior_out, row), job_.prior_out.dim_stride, kF32, dim_, other_);
    return {lse, 1.0f};
  }

  const WaveArguments& wave_;
  const AttendArguments& job_;
  const Task& task_;
  const int first_task_;
  const SegmentView view_;
  const int dim_;
  float* const sums_;
  float* const other_;
};

// All threads of a decoding block call this once they have written its partial results. The last
// block of a unit to do so finishes the unit's rows, which saves a launch.
template <int AtOnce>
KVX_INLINE void finish_if_last(const WaveArguments& wave) {
  const Task& task = own_task(wave);
  const int blocks = (task.parts[kStored] + task.parts[kCopies]) * static_cast<int>(gridDim.z);
  __syncthreads();  // The results are written, and the shared memory is free.
  if (blocks > 1) {
    bool is_last = false;
    if (threadIdx.x == 0) {
      int* const arrivals = wave.arrivals + (task.unit * wave.heads + head_of_block(wave));
      __threadfence();
      is_last = atomicAdd(arrivals, 1) == blocks - 1;
      if (is_last) *arrivals = 0;
      __threadfence();
    }
    if (__syncthreads_and(!is_last)) return;
  }
  const int warp = common_warp_index();
  if (warp >= wave.finishing_warps) return;
  const Finisher<AtOnce> finisher(wave, task_of_block(wave) - task.part, task);
  KVX_NO_UNROLL
  for (int row = warp; row < task.rows; row += wave.finishing_warps) {
    finisher.finish(row);
  }
}

// Follows a prefill kernel, whose units have too many rows for one block to finish.
KVX_KERNEL(finish, WaveArguments, 4) {
  const int first_task = job.units[task_of_block(job)];
  const Task& task = job.tasks[first_task];
  const Finisher<2> finisher(job, first_task, task);
  const int first =
      (static_cast<int>(blockIdx.y) * warp_count() + common_warp_index()) * job.finished_rows;
  const int end = lesser(first + job.finished_rows, task.rows);
  const int own = first + lane_index();
  const bool is_left = own < end && !finisher.is_written(own);
  if (!__any_sync(kAllLanes, is_left)) return;
  KVX_NO_UNROLL
  for (int row = first; row < end; ++row) {
    if (__shfl_sync(kAllLanes, int{is_left}, row - first)) finisher.finish(row);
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
  scale_row(sums, job.dim, reciprocal_of(state.total));
  write_row(at(job.out), job.out.dim_stride, job.out.type, job.dim, sums);
  if (lane_index() == 0) store(at(job.lse), state.reference + logf(state.total));
}

}  // namespace kvx::cuda
