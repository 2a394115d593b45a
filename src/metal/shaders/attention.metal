// What decode and prefill share, for KVX_KEY_FORMAT, KVX_KEY_DIM, KVX_VALUE_FORMAT, KVX_VALUE_DIM
// and units of up to KVX_ROWS rows. Attention is three launches:
//   load_queries        queries -> floats, rotated and scaled, [units, KV heads, rows, kKeyWidth]
//   decode or prefill   each task -> partials, [tasks, KV heads, rows, kPartialWidth]
//   finish              a unit's partials -> the output and the log-sum-exp
// All three take the same buffers.
#pragma once

#include "metal/shaders/rows.metal"

enum : int32_t {
  kKeyWidth = 32 * chunks_of(KVX_KEY_DIM),
  kValueWidth = 32 * chunks_of(KVX_VALUE_DIM),
  kPartialWidth = kValueWidth + kPartialTail,
};

// clang-format off
#define KVX_ATTENTION_ARGUMENTS                        \
  constant AttendArguments& job [[buffer(0)]],         \
  device const Unit* units [[buffer(1)]],              \
  device const Task* tasks [[buffer(2)]],              \
  device float* queries [[buffer(3)]],                 \
  device float* partials [[buffer(4)]],                \
  device const int* tables [[buffer(5)]],              \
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
  uint3 position [[threadgroup_position_in_grid]],     \
  uint simd_index [[simdgroup_index_in_threadgroup]],  \
  uint simd_lane [[thread_index_in_simdgroup]]
// clang-format on

// Counts rows in `queries` by unit, and in `partials` by task.
KVX_INLINE int64_t first_row_of(constant AttendArguments& job, int entry, int head) {
  return (int64_t(entry) * job.kv_heads + head) * KVX_ROWS;
}

KVX_INLINE int token_of(device const Unit& unit, int visible) {
  return visible < unit.sinks ? visible : visible + unit.skipped;
}

KVX_INLINE int slot_of(constant AttendArguments& job, device const Unit& unit,
                       device const int* tables, int token) {
  const int entry = job.block_shift >= 0 ? token >> job.block_shift : token / job.block_size;
  return tables[unit.first_block + entry] * job.block_size + (token - entry * job.block_size);
}

// A token's index also counts the tokens that the window has freed.
KVX_INLINE int64_t position_of(device const Unit& unit, device const int64_t* positions,
                               int index) {
  const int placed = index - (unit.end + unit.gap - unit.positions);
  return placed < 0 ? int64_t(index) : positions[unit.first_position + placed];
}

struct QueryRow {
  int query;
  int head;
};

KVX_INLINE QueryRow query_row(constant AttendArguments& job, device const Unit& unit, int kv_head,
                              int row) {
  const int within = unit.first_member + row;
  const QueryRow result = {unit.first_query + within / job.group,
                           kv_head * job.group + within % job.group};
  return result;
}

// What to add to a score: -inf for a hidden token. The rules are those of cpu/visibility.h.
KVX_INLINE float score_term(constant AttendArguments& job, device const Unit& unit,
                            device const int* tables, device const int64_t* positions,
                            device const uchar* mask, QueryRow row, int token) {
  const int from_last = unit.count - row.query;  // 1 for the last query
  const int total = unit.end + unit.gap;
  int index = token < unit.gap_begin ? token : token + unit.gap;
  if (unit.chosen != 0) index = slot_of(job, unit, tables + unit.chosen, token);
  if (job.causal != 0 && index > total - from_last) return -INFINITY;
  if (job.window != 0 || job.exact != 0) {
    const int64_t age =
        position_of(unit, positions, total - from_last) - position_of(unit, positions, index);
    if (job.window != 0 && index >= job.sink_tokens && age >= job.window) return -INFINITY;
    const bool exact =
        index < unit.exact_head || (index >= unit.exact_from && age < job.exact_last);
    if (job.exact != 0 && exact != (job.exact == 1)) return -INFINITY;
  }
  const int column = index - total + job.mask_tokens;
  if (column < 0) return 0.0f;
  const int64_t at = row_offset(job.mask, unit.batch, job.mask_queries - from_last, row.head);
  return load_number(mask + (at + column * job.mask.dim_stride), job.mask.type);
}

// A hidden token stays hidden even if its product is NaN or infinite.
KVX_INLINE float final_score(constant AttendArguments& job, float product, float term) {
  if (job.softcap > 0.0f) product = job.softcap * precise::tanh(product / job.softcap);
  return term == -INFINITY ? term : product + term;
}

// e^x for x up to 0. Results under 1e-30 count for nothing in a softmax.
KVX_INLINE float softmax_exp(float x) { return x < -69.0f ? 0.0f : fast::exp(x); }

// A SIMD group for each row. Rows that the unit lacks are zeros.
kernel void load_queries(KVX_ATTENTION_ARGUMENTS) {
  device const Unit& unit = units[position.x];
  const int head = unit.first_head + int(position.y), index = int(position.z),
            lane = int(simd_lane);
  float row[kKeyWidth / 32] = {};
  if (index < unit.rows) {
    const QueryRow own = query_row(job, unit, head, index);
    read_row<KVX_KEY_DIM>(q + row_offset(job.q, unit.batch, unit.first + own.query, own.head),
                          job.q, lane, row);
    if (job.keys.rotated != 0) rotate_row<KVX_KEY_DIM>(row, lane);
  }
  device float* target = queries + (first_row_of(job, int(position.x), head) + index) * kKeyWidth;
  KVX_UNROLL
  for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
    target[32 * chunk + lane] = row[chunk] * job.scale;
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
  const float keep = softmax_exp(state.reference - raised),
              weight = softmax_exp(reference - raised);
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
  const int head = unit.first_head + int(position.y), index = int(position.z),
            lane = int(simd_lane);
  if (index >= unit.rows) return;
  const QueryRow own = query_row(job, unit, head, index);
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
    for (int visible = 0; visible < unit.visible; ++visible) {
      const int token = token_of(unit, visible);
      const float term = score_term(job, unit, tables, positions, mask, own, token);
      if (term == -INFINITY) continue;
      const int slot = slot_of(job, unit, tables, token);
      float key[kKeyWidth / 32], product = 0.0f;
      decode_row<KVX_KEY_FORMAT, KVX_KEY_DIM>(keys, key_scales, job.keys, slot, head, lane, key);
      KVX_UNROLL
      for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
        product += key[chunk] * query[32 * chunk + lane];
      }
      decode_row<KVX_VALUE_FORMAT, KVX_VALUE_DIM>(values, value_scales, job.values, slot, head,
                                                  lane, part);
      absorb(state, final_score(job, simd_sum(product), term), 1.0f, part);
    }
  }

  if (job.sink_logits.type != kAbsent) {
    const float sink = load_number(sink_logits + row_offset(job.sink_logits, 0, 0, own.head),
                                   job.sink_logits.type);
    const float no_values[kValueWidth / 32] = {};
    absorb(state, sink > FLT_MAX ? FLT_MAX : sink, 1.0f, no_values);
  }
  const int64_t token = unit.first + own.query;
  float prior = -INFINITY;
  if (job.prior_lse.type != kAbsent) {
    prior = load_number(prior_lse + row_offset(job.prior_lse, unit.batch, token, own.head), kF32);
    const float no_values[kValueWidth / 32] = {};
    absorb(state, prior, 1.0f, no_values);
  }
  const float reciprocal = state.total == 0.0f ? 0.0f : 1.0f / state.total;
  KVX_UNROLL
  for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] *= reciprocal;
  if (job.values.rotated != 0) rotate_row<KVX_VALUE_DIM>(state.sums, lane);
  if (prior != -INFINITY) {
    read_row<KVX_VALUE_DIM>(prior_out + row_offset(job.prior_out, unit.batch, token, own.head),
                            job.prior_out, lane, part);
    const float share = softmax_exp(prior - state.reference) * reciprocal;
    KVX_UNROLL
    for (int chunk = 0; chunk < kValueWidth / 32; ++chunk) state.sums[chunk] += part[chunk] * share;
  }
  write_row<KVX_VALUE_DIM>(out + row_offset(job.out, unit.batch, token, own.head), job.out, lane,
                           state.sums);
  if (lane == 0 && job.lse.type != kAbsent) {
    store_number(lse + row_offset(job.lse, unit.batch, token, own.head), kF32,
                 state.reference + precise::log(state.total));
  }
}
