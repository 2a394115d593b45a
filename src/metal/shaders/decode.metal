// The first launch of attention for a few rows, which reads each key and value once for all of
// them. A threadgroup takes one task and one KV head, and its SIMD groups take tiles of 32 tokens
// in turn. Further threadgroups store the step's new tokens, which no task reads.
#include "metal/shaders/finish.metal"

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
template <typename PartView>
KVX_INLINE void key_products(thread const PartView& view, threadgroup const float4* query_quads,
                             int slot, int lane, thread float* products) {
  typename PartView::KeyRow rows[4];
  KVX_UNROLL
  for (int t = 0; t < 4; ++t) rows[t] = view.key_row(simd_shuffle(slot, ushort(lane / 4 * 4 + t)));
  float4 sums[KVX_ROWS];
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) sums[row] = float4(0.0f);
#pragma clang loop unroll_count(4)
  for (int chunk = 0; chunk < kKeyWidth; chunk += 32) {
    KVX_UNROLL
    for (int second = 0; second < 8; second += 4) {
      const int i = chunk + lane % 4 * 8 + second;
      if (KVX_KEY_DIM % 32 != 0 && i >= KVX_KEY_DIM) continue;
      float4 key[4];
      KVX_UNROLL
      for (int t = 0; t < 4; ++t)
        key[t] = decode4<typename PartView::KeyFormat, KVX_KEY_DIM>(rows[t], i);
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
template <typename PartView>
KVX_INLINE void add_values(thread const PartView& view, threadgroup const float* weights, int slot,
                           int lane, thread float4* sums) {
#pragma clang loop unroll_count(4)
  for (int turn = 0; turn < kValueLanes; ++turn) {
    const int t = turn * (32 / kValueLanes) + lane / kValueLanes;
    const typename PartView::ValueRow at = view.value_row(simd_shuffle(slot, ushort(t)));
    KVX_UNROLL
    for (int j = 0; j < kQuadsPerLane; ++j) {
      const int quad = j * kValueLanes + lane % kValueLanes;
      if (kValueQuads % kValueLanes != 0 && quad >= kValueQuads) continue;
      const float4 value = decode4<typename PartView::ValueFormat, KVX_VALUE_DIM>(at, 4 * quad);
      KVX_UNROLL
      for (int row = 0; row < KVX_ROWS; ++row) {
        sums[row * kQuadsPerLane + j] += value * weights[t * KVX_ROWS + row];
      }
    }
  }
}

// The threadgroup's memory.
struct Shared {
  threadgroup float4* query_quads;  // [rows, kKeyWidth / 4]
  threadgroup float* weights;       // [SIMD groups, tokens, rows]
  threadgroup float* references;    // [SIMD groups, rows]
  threadgroup float* totals;
  threadgroup float4* sums;  // [rows, kValueQuads]
};

// One SIMD group's softmax over its tiles. A lane's total is that of its own tokens.
struct Tiles {
  float references[KVX_ROWS];
  float totals[KVX_ROWS];
  float4 sums[KVX_ROWS * kQuadsPerLane];
};

template <typename PartView>
KVX_INLINE void share_queries(thread const PartView& view, Shared shared, int simd, int lane) {
  threadgroup float* queries = reinterpret_cast<threadgroup float*>(shared.query_quads);
  for (int row = simd; row < KVX_ROWS; row += kDecodeSimdGroups) {
    float chunks[kKeyWidth / 32];
    view.read_query(row, lane, chunks);
    KVX_UNROLL
    for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
      queries[row * kKeyWidth + 32 * chunk + lane] = chunks[chunk] * view.scale();
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Takes in the 32 visible tokens from `place` on. Lanes past `end` read the last token again, with
// no weight.
template <typename PartView>
KVX_INLINE void add_tile(thread const PartView& view, Shared shared, int place, int end, int simd,
                         int lane, thread Tiles& state) {
  const int token = view.visible_token(min(place + lane, end - 1));
  float terms[KVX_ROWS] = {};
  if (!view.is_plain_tile(place, end)) {
    bool seen = false;
    KVX_UNROLL
    for (int row = 0; row < KVX_ROWS; ++row) {
      const bool exists = place + lane < end && row < view.rows();
      terms[row] = exists ? view.term(view.query_row(row), token) : -INFINITY;
      seen |= terms[row] != -INFINITY;
    }
    if (!simd_any(seen)) return;
  }

  const int slot = view.slot(token);
  const float key_scale = view.key_scale(slot);
  const float value_scale = view.value_scale(slot);
  threadgroup float* weights = shared.weights + simd * 32 * KVX_ROWS;
  float products[KVX_ROWS];
  key_products(view, shared.query_quads, slot, lane, products);
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    const float score = view.score(products[row] * key_scale, terms[row]);
    const float raised = simd_max(fmax(state.references[row], score));
    const float keep = softmax_exp(state.references[row] - raised);
    const float weight = softmax_exp(score - raised);
    state.references[row] = raised;
    state.totals[row] = state.totals[row] * keep + weight;
    weights[lane * KVX_ROWS + row] = weight * value_scale;
    KVX_UNROLL
    for (int j = 0; j < kQuadsPerLane; ++j) state.sums[row * kQuadsPerLane + j] *= keep;
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
  add_values(view, weights, slot, lane, state.sums);
  simdgroup_barrier(mem_flags::mem_threadgroup);  // before the next tile overwrites the weights
}

template <typename PartView>
KVX_INLINE void add_task(thread const PartView& view, device const Task& task, Shared shared,
                         int simd, int lane, thread Tiles& state) {
  share_queries(view, shared, simd, lane);
  for (int tile = 32 * simd; tile < task.end - task.begin; tile += 32 * kDecodeSimdGroups) {
    add_tile(view, shared, task.begin + tile, task.end, simd, lane, state);
  }
}

// The SIMD groups agree on a reference, and then add their sums in turn.
KVX_INLINE void write_partials(thread Tiles& state, Shared shared, int simd, int lane,
                               device float* partial) {
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    const float total = simd_sum(state.totals[row]);
    if (lane != 0) continue;
    shared.references[simd * KVX_ROWS + row] = state.references[row];
    shared.totals[simd * KVX_ROWS + row] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    float common = -FLT_MAX;
    float total = 0.0f;
    for (int i = row; i < kDecodeSimdGroups * KVX_ROWS; i += KVX_ROWS) {
      common = fmax(common, shared.references[i]);
    }
    for (int i = row; i < kDecodeSimdGroups * KVX_ROWS; i += KVX_ROWS) {
      total += shared.totals[i] * softmax_exp(shared.references[i] - common);
    }
    if (simd == 0 && lane == 0) {
      partial[row * kPartialWidth + kValueWidth] = common;
      partial[row * kPartialWidth + kValueWidth + 1] = total;
      partial[row * kPartialWidth + kValueWidth + 2] = 1.0f;
    }
    const float keep = softmax_exp(state.references[row] - common);
    KVX_UNROLL
    for (int j = 0; j < kQuadsPerLane; ++j) {
      float4 sum = state.sums[row * kQuadsPerLane + j] * keep;
      KVX_UNROLL
      for (int apart = kValueLanes; apart < 32; apart *= 2) {
        sum += simd_shuffle_xor(sum, ushort(apart));
      }
      state.sums[row * kQuadsPerLane + j] = sum;
    }
  }
  for (int turn = 0; turn < kDecodeSimdGroups; ++turn) {
    if (turn > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    KVX_UNROLL
    for (int i = 0; i < KVX_ROWS * kQuadsPerLane; ++i) {
      const int row = i / kQuadsPerLane;
      const int quad = i % kQuadsPerLane * kValueLanes + lane;
      if (simd != turn || lane >= kValueLanes || quad >= kValueQuads) continue;
      float4 sum = state.sums[i];
      if (turn > 0) sum += shared.sums[row * kValueQuads + quad];
      if (turn < kDecodeSimdGroups - 1) {
        shared.sums[row * kValueQuads + quad] = sum;
      } else {
        reinterpret_cast<device float4*>(partial + row * kPartialWidth)[quad] = sum;
      }
    }
  }
}

// The first SIMD group stores a new token's keys, and the second its values.
template <typename Keys, typename Values>
KVX_INLINE void store_token(constant StoreArgument& rows, device const uchar* new_keys,
                            device const uchar* new_values, device const TokenPlace* places,
                            int index, Target keys, Target values, int head, int simd, int lane) {
  static_assert(kDecodeSimdGroups == 2, "one for each side");
  if (simd == 0) {
    const Source<KVX_KEY_DIM> source = {new_keys, &rows.keys, places + index, head, lane};
    store_row<KVX_KEY_DIM>(Keys(), source, places, keys);
  } else {
    const Source<KVX_VALUE_DIM> source = {new_values, &rows.values, places + index, head, lane};
    store_row<KVX_VALUE_DIM>(Values(), source, places, values);
  }
}

// The threadgroups go through the new tokens, their copies, and then the tasks.
kernel void decode(KVX_ATTENTION_ARGUMENTS) {
  threadgroup float4 query_quads[KVX_ROWS * kKeyWidth / 4];
  threadgroup float tile_weights[kDecodeSimdGroups * 32 * KVX_ROWS];
  threadgroup float simd_references[kDecodeSimdGroups * KVX_ROWS];
  threadgroup float simd_totals[kDecodeSimdGroups * KVX_ROWS];
  threadgroup float4 common_sums[KVX_ROWS * kValueQuads];

  const int simd = int(simd_index);
  const int lane = lane_of(simd_lane);
  int index = int(position.x);
  if (index < job.new_tokens.tokens) {
    const Target key_target = {&job.parts[kStoredPart].keys, keys, key_scales};
    const Target value_target = {&job.parts[kStoredPart].values, values, value_scales};
    store_token<KVX_KEY_FORMAT, KVX_VALUE_FORMAT>(job.new_tokens, new_keys, new_values, places,
                                                  index, key_target, value_target, int(position.y),
                                                  simd, lane);
    return;
  }
  index -= job.new_tokens.tokens;
#if KVX_HAS_COPIES
  if (index < job.new_tokens.copies) {
    const Target key_target = {&job.parts[kCopiesPart].keys, key_copies, key_scales};
    const Target value_target = {&job.parts[kCopiesPart].values, value_copies, value_scales};
    store_token<KVX_KEY_COPY_FORMAT, KVX_VALUE_COPY_FORMAT>(
        job.new_tokens, new_keys, new_values, copy_places, index, key_target, value_target,
        int(position.y), simd, lane);
    return;
  }
  index -= job.new_tokens.copies;
#endif

  device const Task& task = tasks[index];
  device const Unit& unit = units[task.unit];
  const int head = unit.first_head + int(position.y);
  const Shared shared = {query_quads, tile_weights, simd_references, simd_totals, common_sums};
  Tiles state;
  KVX_UNROLL
  for (int row = 0; row < KVX_ROWS; ++row) {
    state.references[row] = -FLT_MAX;
    state.totals[row] = 0.0f;
  }
  KVX_UNROLL
  for (int i = 0; i < KVX_ROWS * kQuadsPerLane; ++i) state.sums[i] = float4(0.0f);

  if (task.part == kStoredPart)
    add_task(KVX_STORED_VIEW(unit, head), task, shared, simd, lane, state);
#if KVX_HAS_COPIES
  if (task.part == kCopiesPart)
    add_task(KVX_COPIES_VIEW(unit, head), task, shared, simd, lane, state);
#endif
  write_partials(state, shared, simd, lane, partials + first_partial_of(job, index, head));
}
