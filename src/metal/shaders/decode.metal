// Attention for a few rows, which reads each key and value once for all of them. A threadgroup
// takes one task and one KV head, and its SIMD groups take tiles of 32 tokens in turn.
#include "metal/shaders/attention.metal"

constexpr int lanes_for(int quads, int lanes) {
  return lanes >= quads || lanes == 32 ? lanes : lanes_for(quads, 2 * lanes);
}

enum : int32_t {
  kValueQuads = (KVX_VALUE_DIM + 3) / 4,
  kValueLanes = lanes_for(kValueQuads, 1),  // those that share a token's values
  kQuadsPerLane = (kValueQuads + kValueLanes - 1) / kValueLanes,
};

// Gives each lane the products of its own token. Four lanes share four tokens, so that they read
// neighbouring bytes and use each piece of a query four times.
KVX_INLINE void key_products(constant AttendArguments& job, Plane keys,
                             threadgroup const float4* query_quads, int slot, int head, int lane,
                             thread float* products) {
  KeyRow rows[4];
  KVX_UNROLL
  for (int t = 0; t < 4; ++t) {
    rows[t] = stored_row<KVX_KEY_DIM>(KVX_KEY_FORMAT(), keys, job.keys,
                                      simd_shuffle(slot, ushort(lane / 4 * 4 + t)), head);
  }
  float4 sums[KVX_ROWS];
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) sums[row] = float4(0.0f);
  for (int first = lane % 4 * 8; first < KVX_KEY_DIM; first += 32) {
    KVX_UNROLL
    for (int second = 0; second < 8; second += 4) {
      const int i = first + second;
      if (KVX_KEY_DIM % 8 != 0 && i >= KVX_KEY_DIM) continue;
      float4 key[4];
      KVX_UNROLL
      for (int t = 0; t < 4; ++t) key[t] = decode4<KVX_KEY_FORMAT, KVX_KEY_DIM>(rows[t], i);
      KVX_UNROLL
      for (int row = 0; row < KVX_ROWS; ++row) {
        const float4 query = query_quads[(row * kKeyWidth + i) / 4];
        sums[row] +=
            float4(dot(query, key[0]), dot(query, key[1]), dot(query, key[2]), dot(query, key[3]));
      }
    }
  }
  // Each exchange halves the tokens that a lane is still summing.
  const bool upper = (lane & 2) != 0;
  const bool odd = (lane & 1) != 0;
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    const float2 low = sums[row].xy, high = sums[row].zw;
    const float2 pair = (upper ? high : low) + simd_shuffle_xor(upper ? low : high, ushort(2));
    products[row] = (odd ? pair.y : pair.x) + simd_shuffle_xor(odd ? pair.x : pair.y, ushort(1));
  }
}

// Adds a tile's values to `sums`, which are [rows, kQuadsPerLane]. `weights` are [tokens, rows].
KVX_INLINE void add_values(constant AttendArguments& job, Plane values,
                           threadgroup const float* weights, int slot, int head, int lane,
                           thread float4* sums) {
#pragma clang loop unroll_count(4)
  for (int turn = 0; turn < kValueLanes; ++turn) {
    const int t = turn * (32 / kValueLanes) + lane / kValueLanes;
    const ValueRow at = stored_row<KVX_VALUE_DIM>(KVX_VALUE_FORMAT(), values, job.values,
                                                  simd_shuffle(slot, ushort(t)), head);
    KVX_UNROLL
    for (int j = 0; j < kQuadsPerLane; ++j) {
      const int quad = j * kValueLanes + lane % kValueLanes;
      if (kValueQuads % kValueLanes != 0 && quad >= kValueQuads) continue;
      const float4 value = decode4<KVX_VALUE_FORMAT, KVX_VALUE_DIM>(at, 4 * quad);
      KVX_UNROLL
      for (int row = 0; row < KVX_ROWS; ++row) {
        sums[row * kQuadsPerLane + j] += value * weights[t * KVX_ROWS + row];
      }
    }
  }
}

kernel void decode(KVX_ATTENTION_ARGUMENTS) {
  threadgroup float4 query_quads[KVX_ROWS * kKeyWidth / 4];
  threadgroup float tile_weights[kSimdGroups * 32 * KVX_ROWS];
  threadgroup float simd_references[kSimdGroups * KVX_ROWS];
  threadgroup float simd_totals[kSimdGroups * KVX_ROWS];
  threadgroup float4 common_sums[KVX_ROWS * kValueQuads];

  device const Task& task = tasks[position.x];
  device const Unit& unit = units[task.unit];
  const UnitView view(job, unit, tables_of(job, segments, blocks, positions), mask);
  const int head = unit.first_head + int(position.y);
  const int simd = int(simd_index);
  const int lane = int(simd_lane);
  const int member = 32 * simd + lane;
  device const float4* unit_queries = reinterpret_cast<device const float4*>(
      queries + first_row_of(job, task.unit, head) * kKeyWidth);
  for (int i = member; i < KVX_ROWS * kKeyWidth / 4; i += 32 * kSimdGroups) {
    query_quads[i] = unit_queries[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float references[KVX_ROWS], totals[KVX_ROWS];  // a lane's total is that of its own tokens
  float4 sums[KVX_ROWS * kQuadsPerLane];
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    references[row] = -FLT_MAX;
    totals[row] = 0.0f;
  }
  KVX_UNROLL
  for (int i = 0; i < KVX_ROWS * kQuadsPerLane; ++i) sums[i] = float4(0.0f);
  threadgroup float* weights = tile_weights + simd * 32 * KVX_ROWS;

  const int count = task.end - task.begin;
  for (int tile = 32 * simd; tile < count; tile += 32 * kSimdGroups) {
    // Lanes past the end read the last token again, with no weight.
    const int token = view.visible_token(task.begin + min(tile + lane, count - 1));
    float terms[KVX_ROWS];
    bool seen = false;
    KVX_UNROLL
    for (int row = 0; row < KVX_ROWS; ++row) {
      const bool exists = tile + lane < count && row < unit.rows;
      terms[row] = exists ? view.term(view.query_row(head, row), token) : -INFINITY;
      seen |= terms[row] != -INFINITY;
    }
    if (!simd_any(seen)) continue;

    const int slot = view.slot(token);
    const float key_scale = row_scale<KVX_KEY_FORMAT>(key_scales, job.keys, slot, head);
    const float value_scale = row_scale<KVX_VALUE_FORMAT>(value_scales, job.values, slot, head);
    float products[KVX_ROWS];
    key_products(job, view.plane(keys), query_quads, slot, head, lane, products);
    KVX_UNROLL
    for (int row = 0; row < KVX_ROWS; ++row) {
      const float score = final_score(job.rule, products[row] * key_scale, terms[row]);
      const float raised = simd_max(fmax(references[row], score));
      const float keep = softmax_exp(references[row] - raised);
      const float weight = softmax_exp(score - raised);
      references[row] = raised;
      totals[row] = totals[row] * keep + weight;
      weights[lane * KVX_ROWS + row] = weight * value_scale;
      KVX_UNROLL
      for (int j = 0; j < kQuadsPerLane; ++j) sums[row * kQuadsPerLane + j] *= keep;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    add_values(job, view.plane(values), weights, slot, head, lane, sums);
    simdgroup_barrier(mem_flags::mem_threadgroup);  // before the next tile overwrites the weights
  }

  // The SIMD groups agree on a reference, and then add their sums in turn.
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    const float total = simd_sum(totals[row]);
    if (lane != 0) continue;
    simd_references[simd * KVX_ROWS + row] = references[row];
    simd_totals[simd * KVX_ROWS + row] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  device float* partial = partials + first_row_of(job, int(position.x), head) * kPartialWidth;
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    float common = -FLT_MAX;
    float total = 0.0f;
    for (int i = row; i < kSimdGroups * KVX_ROWS; i += KVX_ROWS) {
      common = fmax(common, simd_references[i]);
    }
    for (int i = row; i < kSimdGroups * KVX_ROWS; i += KVX_ROWS) {
      total += simd_totals[i] * softmax_exp(simd_references[i] - common);
    }
    if (member == 0) {
      partial[row * kPartialWidth + kValueWidth] = common;
      partial[row * kPartialWidth + kValueWidth + 1] = total;
    }
    KVX_UNROLL
    for (int j = 0; j < kQuadsPerLane; ++j) {
      float4 sum = sums[row * kQuadsPerLane + j] * softmax_exp(references[row] - common);
      KVX_UNROLL
      for (int apart = kValueLanes; apart < 32; apart *= 2) {
        sum += simd_shuffle_xor(sum, ushort(apart));
      }
      sums[row * kQuadsPerLane + j] = sum;
    }
  }
  for (int turn = 0; turn < kSimdGroups; ++turn) {
    KVX_UNROLL
    for (int i = 0; i < KVX_ROWS * kQuadsPerLane; ++i) {
      const int row = i / kQuadsPerLane;
      const int quad = i % kQuadsPerLane * kValueLanes + lane;
      if (simd != turn || lane >= kValueLanes || quad >= kValueQuads) continue;
      float4 sum = sums[i];
      if (turn > 0) sum += common_sums[row * kValueQuads + quad];
      common_sums[row * kValueQuads + quad] = sum;
      if (turn < kSimdGroups - 1) continue;
      reinterpret_cast<device float4*>(partial + row * kPartialWidth)[quad] = sum;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
