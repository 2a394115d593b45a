// Attention for 32 rows, on 8 x 8 matrices. A threadgroup takes one task, one KV head and one slice
// of the values. It decodes a tile of 32 tokens once, piece by piece, and each SIMD group
// multiplies the pieces with its own 8 rows. Nothing depends on how a matrix is spread over the
// lanes.
#include "metal/shaders/attention.metal"

enum : int32_t {
  kKeyPiece = kKeyWidth % 64 == 0 ? 64 : 32,
  kValuePiece = kValueWidth % 64 == 0 ? 64 : 32,
  kSliceWidth = int(kValueWidth) < int(kValueSlice) ? int(kValueWidth) : int(kValueSlice),
  kPieceStride = 64 + 4,  // the padding spreads a column over the memory banks
  // A SIMD group's rows hold 32 scores, and then a diagonal matrix.
  kScoreStride = 32 + 8,
};

// Four threads decode the values [first, first + Width) of one token's row. No row gives zeros.
template <typename Format, int Dim, int Width>
KVX_INLINE void decode_piece(typename RowOf<Format>::Type row, bool present, float scale, int first,
                             int member, threadgroup float4* piece) {
  KVX_UNROLL
  for (int turn = 0; turn < Width / 16; ++turn) {
    const int quad = 4 * turn + member % 4;
    const int i = first + 4 * quad;
    float4 x = float4(0.0f);
    if (present && i < Dim) x = decode4<Format, Dim>(row, i) * scale;
    piece[member / 4 * (kPieceStride / 4) + quad] = x;
  }
}

kernel void prefill(KVX_ATTENTION_ARGUMENTS) {
  threadgroup float4 piece_quads[32 * kPieceStride / 4];
  threadgroup float all_scores[kPrefillRows * kScoreStride];

  device const Task& task = tasks[position.x];
  device const Unit& unit = units[task.unit];
  const UnitView view(job, unit, tables_of(job, segments, blocks, positions), mask);
  const int head = unit.first_head + int(position.y);
  const int slice = int(position.z) * kValueSlice;
  const int simd = int(simd_index);
  const int lane = int(simd_lane);
  const int member = 32 * simd + lane;
  threadgroup const float* piece = reinterpret_cast<threadgroup const float*>(&piece_quads[0]);
  threadgroup float* scores = all_scores + 8 * simd * kScoreStride;
  device const float* simd_queries =
      queries + (first_row_of(job, task.unit, head) + 8 * simd) * kKeyWidth;
  // In the softmax, four lanes share a row, and each has 8 of the tile's tokens.
  const int row = member / 4;
  const int column = lane % 4 * 8;
  const QueryRow query_row = view.query_row(head, row);
  threadgroup float* row_scores = all_scores + row * kScoreStride;

  float reference = -FLT_MAX;
  float total = 0.0f;
  simdgroup_float8x8 sums[kSliceWidth / 8];
  KVX_UNROLL
  for (int i = 0; i < kSliceWidth / 8; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);

  const int count = task.end - task.begin;
  for (int tile = 0; tile < count; tile += 32) {
    float terms[8];
    bool seen = false;
    KVX_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int at = tile + column + i;
      const bool exists = at < count && row < unit.rows;
      terms[i] = exists ? view.term(query_row, view.visible_token(task.begin + at)) : -INFINITY;
      seen |= terms[i] != -INFINITY;
    }
    // A SIMD group that sees nothing here still helps to decode.
    const bool active = simd_any(seen);
    const bool present = tile + member / 4 < count;
    const int token = view.visible_token(task.begin + min(tile + member / 4, count - 1));
    const int slot = view.slot(token);

    simdgroup_float8x8 products[4], left, right;
    KVX_UNROLL
    for (int t = 0; t < 4; ++t) products[t] = make_filled_simdgroup_matrix<float, 8>(0.0f);
    const KeyRow key =
        stored_row<KVX_KEY_DIM>(KVX_KEY_FORMAT(), view.plane(keys), job.keys, slot, head);
    const float key_scale = row_scale<KVX_KEY_FORMAT>(key_scales, job.keys, slot, head);
    for (int first = 0; first < kKeyWidth; first += kKeyPiece) {
      decode_piece<KVX_KEY_FORMAT, KVX_KEY_DIM, kKeyPiece>(key, present, key_scale, first, member,
                                                           piece_quads);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (active) {
        KVX_UNROLL
        for (int i = 0; i < kKeyPiece; i += 8) {
          simdgroup_load(left, simd_queries + first + i, ulong(kKeyWidth));
          KVX_UNROLL
          for (int t = 0; t < 4; ++t) {
            simdgroup_load(right, piece + 8 * t * kPieceStride + i, ulong(kPieceStride),
                           ulong2(0, 0), true);
            simdgroup_multiply_accumulate(products[t], left, right, products[t]);
          }
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    if (active) {
      KVX_UNROLL
      for (int t = 0; t < 4; ++t) simdgroup_store(products[t], scores + 8 * t, ulong(kScoreStride));
      simdgroup_barrier(mem_flags::mem_threadgroup);
      float raised = reference;
      KVX_UNROLL
      for (int i = 0; i < 8; ++i) {
        terms[i] = final_score(job.rule, row_scores[column + i], terms[i]);
        raised = fmax(raised, terms[i]);
      }
      raised = fmax(raised, simd_shuffle_xor(raised, ushort(1)));
      raised = fmax(raised, simd_shuffle_xor(raised, ushort(2)));
      const bool rescaled = simd_any(raised != reference);
      const float keep = softmax_exp(reference - raised);
      reference = raised;
      total *= keep;
      KVX_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float weight = softmax_exp(terms[i] - raised);
        row_scores[column + i] = weight;
        total += weight;
      }
      KVX_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int place = lane % 4 * 2 + i;
        row_scores[32 + place] = place == row % 8 ? keep : 0.0f;
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
      KVX_UNROLL
      for (int t = 0; t < 4; ++t) simdgroup_load(products[t], scores + 8 * t, ulong(kScoreStride));
      if (rescaled) {
        simdgroup_load(left, scores + 32, ulong(kScoreStride));
        KVX_UNROLL
        for (int i = 0; i < kSliceWidth / 8; ++i) simdgroup_multiply(sums[i], left, sums[i]);
      }
    }

    const ValueRow value =
        stored_row<KVX_VALUE_DIM>(KVX_VALUE_FORMAT(), view.plane(values), job.values, slot, head);
    const float value_scale = row_scale<KVX_VALUE_FORMAT>(value_scales, job.values, slot, head);
    KVX_UNROLL
    for (int first = 0; first < kSliceWidth; first += kValuePiece) {
      decode_piece<KVX_VALUE_FORMAT, KVX_VALUE_DIM, kValuePiece>(
          value, present, value_scale, slice + first, member, piece_quads);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (active) {
        KVX_UNROLL
        for (int i = 0; i < kValuePiece; i += 8) {
          KVX_UNROLL
          for (int t = 0; t < 4; ++t) {
            simdgroup_load(right, piece + 8 * t * kPieceStride + i, ulong(kPieceStride));
            simdgroup_multiply_accumulate(sums[(first + i) / 8], products[t], right,
                                          sums[(first + i) / 8]);
          }
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  device float* partial = partials + first_row_of(job, int(position.x), head) * kPartialWidth;
  KVX_UNROLL
  for (int i = 0; i < kSliceWidth; i += 8) {
    if (slice + i >= kValueWidth) continue;
    simdgroup_store(sums[i / 8], partial + 8 * simd * kPartialWidth + slice + i,
                    ulong(kPartialWidth));
  }
  total += simd_shuffle_xor(total, ushort(1));
  total += simd_shuffle_xor(total, ushort(2));
  if (slice == 0 && lane % 4 == 0) {
    partial[row * kPartialWidth + kValueWidth] = reference;
    partial[row * kPartialWidth + kValueWidth + 1] = total;
  }
}
