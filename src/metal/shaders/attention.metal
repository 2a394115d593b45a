// What decode and prefill share, for KVX_KEY_FORMAT, KVX_KEY_DIM, KVX_VALUE_FORMAT, KVX_VALUE_DIM
// and units of up to KVX_ROWS rows. Attention is three launches:
//   load_queries        queries -> floats, rotated and scaled, [units, KV heads, rows, kKeyWidth]
//   decode or prefill   each task -> partials, [tasks, KV heads, rows, kPartialWidth]
//   finish              a unit's partials -> the output and the log-sum-exp
// All three take the same buffers.
#pragma once

#include "backend/attention_rule.h"
#include "metal/shaders/rows.metal"

enum : int32_t {
  kKeyWidth = 32 * chunks_of(KVX_KEY_DIM),
  kValueWidth = 32 * chunks_of(KVX_VALUE_DIM),
  kPartialWidth = kValueWidth + kPartialTail,
};

typedef RowOf<KVX_KEY_FORMAT>::Type KeyRow;
typedef RowOf<KVX_VALUE_FORMAT>::Type ValueRow;

// clang-format off
#define KVX_ATTENTION_ARGUMENTS                        \
  constant AttendArguments& job [[buffer(0)]],         \
  device const Unit* units [[buffer(1)]],              \
  device const Task* tasks [[buffer(2)]],              \
  device float* queries [[buffer(3)]],                 \
  device float* partials [[buffer(4)]],                \
  device const int* blocks [[buffer(5)]],              \
  device const int64_t* positions [[buffer(6)]],       \
  device const uchar* keys [[buffer(7)]],              \
  device const uchar* values [[buffer(8)]],            \
  device const float* key_scales [[buffer(9)]],        \
  device const float* value_scales [[buffer(10)]],     \
  device const uchar* q [[buffer(11)]],                \
  device const uchar* mask [[buffer(12)]],             \
  device const uchar* sink_logits [[buffer(13)]],      \
  device uchar* out [[buffer(14)]],                    \
  device uchar* lse [[buffer(15)]],                    \
  device const uchar* prior_out [[buffer(16)]],        \
  device const uchar* prior_lse [[buffer(17)]],        \
  device const PackedSegment* segments [[buffer(18)]], \
  uint3 position [[threadgroup_position_in_grid]],     \
  uint simd_index [[simdgroup_index_in_threadgroup]],  \
  uint simd_lane [[thread_index_in_simdgroup]]
// clang-format on

// Counts rows in `queries` by unit, and in `partials` by task.
KVX_INLINE int64_t first_row_of(constant AttendArguments& job, int entry, int head) {
  return (int64_t(entry) * job.kv_heads + head) * KVX_ROWS;
}

// The caller's mask, as Visibility::term reads it.
struct Mask {
  KVX_INLINE float read(int batch, int row, int head, int column) const {
    const int64_t offset = row_at(*rows, batch, row, head) + column * rows->dim_stride;
    return load_number(buffer + offset, rows->type);
  }

  device const uchar* buffer;
  constant TensorArgument* rows;
};

// A unit as its kernels see it: the shared rule, and where its rows and tokens are.
class UnitView {
 public:
  KVX_INLINE UnitView(constant AttendArguments& job, device const Unit& unit, Tables tables,
                      device const uchar* mask)
      : job_(&job),
        unit_(&unit),
        segment_(tables.segments + unit.segment),
        tables_(tables),
        mask_(mask) {}

  KVX_INLINE QueryRow query_row(int kv_head, int row) const {
    const int members = job_->heads_per_kv_head;
    const int member = unit_->first_member + row;
    const QueryRow result = {unit_->first_query + member / members,
                             kv_head * members + member % members};
    return result;
  }

  // Where a query row starts in the buffer of one of the caller's tensors.
  KVX_INLINE int64_t offset_in(constant TensorArgument& rows, QueryRow row) const {
    return row_at(rows, segment_->batch, segment_->first + row.query, row.head);
  }

  // Which token is at `place` among the unit's visible ones.
  KVX_INLINE int visible_token(int place) const {
    const Reach reach = {unit_->reach.leading, unit_->reach.skipped, unit_->reach.visible};
    return token_in(reach, place);
  }

  // The token's row in the planes.
  KVX_INLINE int slot(int token) const {
    const Slot found = slot_of(tables_, segment_->first_block, token);
    return int(found.block) * tables_.block_size + int(found.offset);
  }

  KVX_INLINE Plane plane(device const uchar* codes) const {
    const Plane result = {codes, frame_of(tables_, *segment_)};
    return result;
  }

  KVX_INLINE float term(QueryRow row, int token) const {
    const Visibility visibility(job_->rule, *segment_, tables_);
    const Mask mask = {mask_, &job_->mask};
    return visibility.term(mask, row, token);
  }

 private:
  constant AttendArguments* job_;
  device const Unit* unit_;
  device const PackedSegment* segment_;
  Tables tables_;
  device const uchar* mask_;
};

// The kernels do not search the segments, so the tables need no count.
KVX_INLINE Tables tables_of(constant AttendArguments& job, device const PackedSegment* segments,
                            device const int* blocks, device const int64_t* positions) {
  const Tables tables = {segments, blocks, positions, 0, job.block_size, job.block_shift};
  return tables;
}

// e^x for x up to 0. Results under 1e-30 count for nothing in a softmax.
KVX_INLINE float softmax_exp(float x) { return x < -69.0f ? 0.0f : fast::exp(x); }

// A SIMD group for each row. Rows that the unit lacks are zeros.
kernel void load_queries(KVX_ATTENTION_ARGUMENTS) {
  device const Unit& unit = units[position.x];
  const UnitView view(job, unit, tables_of(job, segments, blocks, positions), mask);
  const int head = unit.first_head + int(position.y);
  const int index = int(position.z);  // of the row in its unit
  const int lane = int(simd_lane);
  float row[kKeyWidth / 32] = {};
  if (index < unit.rows) {
    read_row<KVX_KEY_DIM>(q + view.offset_in(job.q, view.query_row(head, index)), job.q, lane, row);
    divide_by_balance<KVX_KEY_FORMAT, KVX_KEY_DIM>(job.keys, view.plane(keys).frame, head, lane,
                                                   row);
    if (job.keys.rotated != 0) rotate_row<KVX_KEY_DIM>(row, lane);
  }
  device float* target = queries + (first_row_of(job, int(position.x), head) + index) * kKeyWidth;
  KVX_UNROLL
  for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
    target[32 * chunk + lane] = row[chunk] * job.rule.scale;
  }
}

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

KVX_INLINE void absorb(thread Softmax& state, float reference, float total,
                       thread const float* sums) {
  const float raised = fmax(state.reference, reference);
  const float keep = softmax_exp(state.reference - raised);
  const float weight = softmax_exp(reference - raised);
  state.reference = raised;
  state.total = state.total * keep + total * weight;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) {
    state.sums[chunk] = state.sums[chunk] * keep + sums[chunk] * weight;
  }
}

// A SIMD group for each row.
kernel void finish(KVX_ATTENTION_ARGUMENTS) {
  device const Unit& unit = units[position.x];
  const UnitView view(job, unit, tables_of(job, segments, blocks, positions), mask);
  const int head = unit.first_head + int(position.y);
  const int index = int(position.z);  // of the row in its unit
  const int lane = int(simd_lane);
  if (index >= unit.rows) return;
  const QueryRow row = view.query_row(head, index);
  Softmax state;
  start(state);
  float part[kValueWidth / 32];
  for (int task = unit.first_task; task < unit.first_task + unit.tasks; ++task) {
    device const float* partial =
        partials + (first_row_of(job, task, head) + index) * kPartialWidth;
    KVX_UNROLL
    for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) {
      part[chunk] = 32 * chunk + lane < KVX_VALUE_DIM ? partial[32 * chunk + lane] : 0.0f;
    }
    absorb(state, partial[kValueWidth], partial[kValueWidth + 1], part);
  }

  // The fast kernels give a hidden token the weight 0, and 0 times NaN is NaN. A row that may be
  // spoiled so is redone token by token, which costs nothing while all values are finite.
  bool spoiled = false;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) spoiled |= !isfinite(state.sums[chunk]);
  if (simd_any(spoiled) && !isnan(state.total)) {
    device const float* query =
        queries + (first_row_of(job, int(position.x), head) + index) * kKeyWidth;
    start(state);
    for (int place = 0; place < unit.reach.visible; ++place) {
      const int token = view.visible_token(place);
      const float term = view.term(row, token);
      if (term == -INFINITY) continue;
      const int slot = view.slot(token);
      float key[kKeyWidth / 32];
      float product = 0.0f;
      decode_row<KVX_KEY_FORMAT, KVX_KEY_DIM>(view.plane(keys), key_scales, job.keys, slot, head,
                                              lane, key);
      KVX_UNROLL
      for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
        product += key[chunk] * query[32 * chunk + lane];
      }
      decode_row<KVX_VALUE_FORMAT, KVX_VALUE_DIM>(view.plane(values), value_scales, job.values,
                                                  slot, head, lane, part);
      absorb(state, final_score(job.rule, simd_sum(product), term), 1.0f, part);
    }
  }

  if (job.sink_logits.type != kAbsent) {
    const float sink =
        load_number(sink_logits + row_at(job.sink_logits, 0, 0, row.head), job.sink_logits.type);
    const float no_values[kValueWidth / 32] = {};
    absorb(state, sink_score(sink), 1.0f, no_values);
  }
  float prior = -INFINITY;
  if (job.prior_lse.type != kAbsent) {
    prior = load_number(prior_lse + view.offset_in(job.prior_lse, row), kF32);
    const float no_values[kValueWidth / 32] = {};
    absorb(state, prior, 1.0f, no_values);
  }
  const float reciprocal = state.total == 0.0f ? 0.0f : 1.0f / state.total;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] *= reciprocal;
  if (job.values.rotated != 0) rotate_row<KVX_VALUE_DIM>(state.sums, lane);
  if (prior != -INFINITY) {
    read_row<KVX_VALUE_DIM>(prior_out + view.offset_in(job.prior_out, row), job.prior_out, lane,
                            part);
    const float share = softmax_exp(prior - state.reference) * reciprocal;
    KVX_UNROLL
    for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] += part[chunk] * share;
  }
  write_row<KVX_VALUE_DIM>(out + view.offset_in(job.out, row), job.out, lane, state.sums);
  if (lane == 0 && job.lse.type != kAbsent) {
    store_number(lse + view.offset_in(job.lse, row), kF32,
                 state.reference + precise::log(state.total));
  }
}
