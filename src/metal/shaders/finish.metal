// The second of attention's two launches. The first, `decode` or `prefill`, has turned each task
// into partials. This merges them, adds the tokens that the first launch stored, and writes the
// results.
#pragma once

#include "metal/shaders/view.metal"

// One row's softmax so far. Weights are relative to the reference score.
struct Softmax {
  float reference;
  float total;
  float sums[kValueWidth / 32];
};

KVX_INLINE void start(thread Softmax& state) {
  state.reference = -FLT_MAX;
  state.total = 0.0f;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] = 0.0f;
}

// Adds weight that has no values yet. Returns the factor that its values must have.
KVX_INLINE float add_weight(thread Softmax& state, float reference, float total) {
  const float raised = fmax(state.reference, reference);
  const float keep = softmax_exp(state.reference - raised);
  const float weight = softmax_exp(reference - raised);
  state.reference = raised;
  state.total = state.total * keep + total * weight;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] *= keep;
  return weight;
}

// The reference is found first, so that no task's loads wait for the task before it.
KVX_INLINE void merge_partials(device const float* first, int64_t stride, int tasks, int lane,
                               thread Softmax& state) {
  start(state);
  for (int task = lane; task < tasks; task += 32) {
    state.reference = fmax(state.reference, first[task * stride + kValueWidth]);
  }
  state.reference = simd_max(state.reference);
  // Each lane weighs one of 32 tasks.
  for (int base = 0; base < tasks; base += 32) {
    const int count = min(tasks - base, 32);
    device const float* tail = first + (base + min(lane, count - 1)) * stride + kValueWidth;
    const float weight = softmax_exp(tail[0] - state.reference);
    state.total += simd_sum(lane < count ? weight * tail[1] : 0.0f);
    const float own_factor = weight * tail[2];
#pragma clang loop unroll_count(8)
    for (int task = 0; task < count; ++task) {
      device const float* partial = first + (base + task) * stride;
      const float factor = simd_shuffle(own_factor, ushort(task));
      KVX_UNROLL
      for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) {
        const int i = 32 * chunk + lane;
        if (i < KVX_VALUE_DIM) state.sums[chunk] += partial[i] * factor;
      }
    }
  }
}

// The first launch gives a hidden token the weight 0, and 0 times NaN is NaN. In 16 bits, a key or
// a value can also overflow.
KVX_INLINE bool may_be_spoiled(thread const Softmax& state) {
  if (isnan(state.total)) return KVX_HALVES != 0;
  bool spoiled = false;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) spoiled |= !isfinite(state.sums[chunk]);
  return simd_any(spoiled);
}

// Adds the visible tokens from `first` on, one by one.
template <typename PartView>
KVX_INLINE void add_tokens(thread const PartView& view, int row, int first, int lane,
                           thread Softmax& state) {
  float query[kKeyWidth / 32];
  bool has_query = false;
  for (int place = first; place < view.span().reach.visible; ++place) {
    const int token = view.visible_token(place);
    const float term = view.term(view.query_row(row), token);
    if (term == -INFINITY) continue;
    if (!has_query) view.read_query(row, lane, query);
    has_query = true;
    const int slot = view.slot(token);
    float key[kKeyWidth / 32];
    view.read_key(slot, lane, key);
    float product = 0.0f;
    KVX_UNROLL
    for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
      product += key[chunk] * (query[chunk] * view.scale());
    }
    float value[kValueWidth / 32];
    view.read_value(slot, lane, value);
    const float weight = add_weight(state, view.score(simd_sum(product), term), 1.0f);
    KVX_UNROLL
    for (int chunk = 0; chunk < kValueWidth / 32; ++chunk)
      state.sums[chunk] += value[chunk] * weight;
    if (isnan(state.total)) break;  // No further token can change the result.
  }
}

// A row that may be spoiled is redone, which costs nothing while all numbers are finite.
template <typename PartView>
KVX_INLINE void finish_part(constant AttendArguments& job, thread const PartView& view,
                            device const float* partials, int head, int row, int lane,
                            thread Softmax& state) {
  device const Span& span = view.span();
  merge_partials(partials + (first_partial_of(job, span.first_task, head) + row * kPartialWidth),
                 first_partial_of(job, 1, 0), span.tasks, lane, state);
  const bool is_redone = may_be_spoiled(state);
  if (is_redone) start(state);
  add_tokens(view, row, is_redone ? 0 : span.older, lane, state);
}

// Stores one member of a cohort that the step has completed, from its exact copy.
template <typename Codec, int Dim>
KVX_INLINE void store_from_copy(Source<Dim> source, device const TokenPlace* places,
                                Target target) {
  if (Codec::kRowShape == RowShape::kCohorts) store_row<Dim>(Kv4(), source, places, target);
}

// A SIMD group for each row, after one for each member of the cohorts to store. No row sees those
// in the stored part.
kernel void finish(KVX_ATTENTION_ARGUMENTS) {
  const int row = int(position.z);
  const int lane = lane_of(simd_lane);
#if KVX_COMPLETES_COHORTS
  if (int(position.x) < job.cohorts.tokens) {
    if (row != 0) return;
    device const TokenPlace* place = places + position.x;
    const Source<KVX_KEY_DIM> key = {key_copies, &job.cohorts.keys, place, int(position.y), lane};
    const Target key_target = {&job.parts[kStoredPart].keys, keys, key_scales};
    store_from_copy<KVX_KEY_FORMAT, KVX_KEY_DIM>(key, places, key_target);
    const Source<KVX_VALUE_DIM> value = {value_copies, &job.cohorts.values, place, int(position.y),
                                         lane};
    const Target value_target = {&job.parts[kStoredPart].values, values, value_scales};
    store_from_copy<KVX_VALUE_FORMAT, KVX_VALUE_DIM>(value, places, value_target);
    return;
  }
#endif
  device const Unit& unit = units[int(position.x) - job.cohorts.tokens];
  if (row >= unit.rows) return;
  const int head = unit.first_head + int(position.y);
  const View<KVX_KEY_FORMAT, KVX_VALUE_FORMAT> view = KVX_STORED_VIEW(unit, head);
  const QueryRow query_row = view.query_row(row);
  Softmax state;
  finish_part(job, view, partials, head, row, lane, state);

  if (job.sink_logits.type != kAbsent) {
    device const uchar* logit = sink_logits + row_at(job.sink_logits, 0, 0, query_row.head);
    add_weight(state, sink_score(load_number(logit, job.sink_logits.type)), 1.0f);
  }
#if KVX_HAS_COPIES
  Softmax exact;
  finish_part(job, KVX_COPIES_VIEW(unit, head), partials, head, row, lane, exact);
  const float exact_weight = add_weight(state, exact.reference, exact.total);
#endif
  const float reciprocal = state.total == 0.0f ? 0.0f : 1.0f / state.total;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] *= reciprocal;
  if (job.parts[kStoredPart].values.rotated != 0) rotate_row<KVX_VALUE_DIM>(state.sums, lane);
#if KVX_HAS_COPIES
  // The copies are not rotated, so their values come in only now.
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) {
    state.sums[chunk] += exact.sums[chunk] * (exact_weight * reciprocal);
  }
#endif
  write_row<KVX_VALUE_DIM>(out + view.offset_in(job.out, query_row), job.out, lane, state.sums);
  if (lane == 0 && job.lse.type != kAbsent) {
    store_number(lse + view.offset_in(job.lse, query_row), kF32,
                 state.reference + precise::log(state.total));
  }
}
