// The first launch of attention for 32 rows, on 8 x 8 matrices. A threadgroup takes one task, one
// KV head and one slice of the values. It decodes a tile of 32 tokens once, piece by piece, and
// each SIMD group multiplies the pieces with its own 8 rows, which stay in its registers. Nothing
// depends on how a matrix is spread over the lanes.
#include "metal/shaders/finish.metal"

// What is multiplied is *staged* in these types. Products are always summed as floats.
#if KVX_HALVES
typedef half Staged;
typedef half4 Staged4;
typedef simdgroup_half8x8 StagedMatrix;
KVX_INLINE Staged4 to_staged(float4 x) { return half4(x); }
#else
typedef float Staged;
typedef float4 Staged4;
typedef simdgroup_float8x8 StagedMatrix;
KVX_INLINE Staged4 to_staged(float4 x) { return x; }
#endif

// A piece has up to 256 bytes of each row, and divides its width.
constexpr int piece_for(int width, int most) {
  return width % most == 0 ? most : piece_for(width, most / 2);
}

enum : int32_t {
  kMostPiece = 256 / int(sizeof(Staged)),
  kKeyPiece = piece_for(kKeyWidth, kMostPiece),
  kValuePiece = piece_for(kValueWidth, kMostPiece),
  kSliceWidth = int(kValueWidth) < int(kValueSlice) ? int(kValueWidth) : int(kValueSlice),
  kPieceStride = kMostPiece + kMostPiece / 16,  // the padding spreads a column over the banks
  // A SIMD group's rows hold 32 scores, and then a diagonal matrix.
  kScoreStride = 32 + 8,
  // In 16 bits, a row's greatest weight becomes this, so that those 2^28 times less stay normal.
  kTopWeight = 1 << 14,
};

// The threadgroup's memory.
struct Shared {
  threadgroup Staged4* piece;   // [tokens, kPieceStride / 4]
  threadgroup float* scores;    // [rows, kScoreStride]
  threadgroup Staged* weights;  // the same, and as floats the same memory
  threadgroup float* scales;    // those of the tile's keys, and then of its values
};

// In the softmax, four lanes share a row, and each has 8 of the tile's tokens.
struct RowState {
  float query_factor;  // turns a product into a score
  float reference;
  float total;
  float greatest;  // of the weights times their values' scales. Only 16-bit weights need it
};

// A power of 2 near the row's greatest magnitude, so that dividing by it rounds nothing.
KVX_INLINE float magnitude_of(thread const float* chunks) {
  float greatest = 0.0f;
  KVX_UNROLL
  for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk)
    greatest = fmax(greatest, fabs(chunks[chunk]));
  const float bounded = fmin(fmax(simd_max(greatest), 1e-30f), 1e30f);
  return as_type<float>(as_type<uint>(bounded) & 0x7f800000u);
}

// Loads the SIMD group's 8 rows into matrices, and returns the factor of this lane's row.
template <typename PartView>
KVX_INLINE float load_queries(thread const PartView& view, Shared shared, int simd, int lane,
                              thread StagedMatrix* matrices) {
  float rows[8][kKeyWidth / 32];
  float own_factor = 1.0f;
  KVX_UNROLL
  for (int row = 0; row < 8; ++row) {
    view.read_query(8 * simd + row, lane, rows[row]);
    const float magnitude = KVX_HALVES ? magnitude_of(rows[row]) : 1.0f;
    if (KVX_HALVES && row == lane / 4) own_factor = magnitude * view.scale();
    KVX_UNROLL
    for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
      rows[row][chunk] *= KVX_HALVES ? 1.0f / magnitude : view.scale();
    }
  }
  threadgroup Staged* staged = shared.weights + 8 * simd * kScoreStride;
  KVX_UNROLL
  for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) {
    KVX_UNROLL
    for (int row = 0; row < 8; ++row) staged[row * kScoreStride + lane] = Staged(rows[row][chunk]);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    KVX_UNROLL
    for (int i = 0; i < 4; ++i) {
      simdgroup_load(matrices[4 * chunk + i], staged + 8 * i, ulong(kScoreStride));
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
  return own_factor;
}

// Four threads decode the values [first, first + Width) of one token's row, without its scale.
template <typename Format, int Dim, int Width>
KVX_INLINE void decode_piece(typename RowOf<Format>::Type row, int first, int member,
                             threadgroup Staged4* piece) {
  KVX_UNROLL
  for (int turn = 0; turn < Width / 16; ++turn) {
    const int quad = 4 * turn + member % 4;
    const int i = first + 4 * quad;
    float4 x = float4(0.0f);
    // Only the last piece of a row, or a slice of long values, can pass the row's end.
    if ((Dim % 32 == 0 && Dim <= kValueSlice) || i < Dim) x = decode4<Format, Dim>(row, i);
    piece[member / 4 * (kPieceStride / 4) + quad] = to_staged(x);
  }
}

// Turns this lane's 8 products into staged weights. Returns the factor of the row's earlier sums.
template <typename PartView>
KVX_INLINE float weigh(thread const PartView& view, Shared shared, int member,
                       thread const float* terms, thread RowState& state) {
  const int column = member % 4 * 8;
  const int first = member / 4 * kScoreStride + column;
  float weights[8];
  float raised = state.reference;
  KVX_UNROLL
  for (int i = 0; i < 8; ++i) {
    float product = shared.scores[first + i];
    // A key that has overflowed must not pass for a hidden one: see may_be_spoiled.
    if (KVX_HALVES && !isfinite(product)) product = NAN;
    if (has_scales<typename PartView::KeyFormat>()) product *= shared.scales[column + i];
    weights[i] = view.score(product * state.query_factor, terms[i]);
    raised = fmax(raised, weights[i]);
  }
  raised = fmax(raised, simd_shuffle_xor(raised, ushort(1)));
  raised = fmax(raised, simd_shuffle_xor(raised, ushort(2)));
  float keep = softmax_exp(state.reference - raised);
  state.reference = raised;
  state.total *= keep;
  KVX_UNROLL
  for (int i = 0; i < 8; ++i) {
    weights[i] = softmax_exp(weights[i] - raised);
    state.total += weights[i];
    if (has_scales<typename PartView::ValueFormat>()) weights[i] *= shared.scales[32 + column + i];
  }

  float factor = KVX_HALVES ? float(kTopWeight) : 1.0f;
  if (KVX_HALVES && has_scales<typename PartView::ValueFormat>()) {
    const float earlier = state.greatest * keep;
    float greatest = earlier;
    KVX_UNROLL
    for (int i = 0; i < 8; ++i) greatest = fmax(greatest, fabs(weights[i]));
    greatest = fmax(greatest, simd_shuffle_xor(greatest, ushort(1)));
    greatest = fmax(greatest, simd_shuffle_xor(greatest, ushort(2)));
    state.greatest = greatest;
    keep = greatest > 0.0f ? earlier / greatest : 0.0f;
    factor = greatest > 0.0f ? factor / greatest : 0.0f;
  }
  KVX_UNROLL
  for (int i = 0; i < 8; ++i) shared.weights[first + i] = Staged(weights[i] * factor);
  return keep;
}

// Takes in the 32 visible tokens from `place` on.
template <typename PartView>
KVX_INLINE void add_tile(thread const PartView& view, Shared shared, int place, int end, int slice,
                         int simd, int lane, thread const StagedMatrix* queries,
                         thread RowState& state, thread simdgroup_float8x8* sums) {
  const int member = 32 * simd + lane;
  const int row = member / 4;
  // A SIMD group that sees nothing here still helps to decode.
  bool active = 8 * simd < view.rows();
  float terms[8] = {};
  if (!view.is_plain_tile(place, end)) {
    bool seen = false;
    KVX_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int at = place + lane % 4 * 8 + i;
      const bool exists = at < end && row < view.rows();
      terms[i] = exists ? view.term(view.query_row(row), view.visible_token(at)) : -INFINITY;
      seen |= terms[i] != -INFINITY;
    }
    active = simd_any(seen);
  }
  // Past `end`, the last token comes again, with no weight.
  const int slot = view.slot(view.visible_token(min(place + member / 4, end - 1)));
  if (member % 4 == 0) shared.scales[member / 4] = view.key_scale(slot);
  if (member % 4 == 1) shared.scales[32 + member / 4] = view.value_scale(slot);

  threadgroup const Staged* piece = reinterpret_cast<threadgroup const Staged*>(shared.piece);
  StagedMatrix right;
  simdgroup_float8x8 products[4];
  KVX_UNROLL
  for (int t = 0; t < 4; ++t) products[t] = make_filled_simdgroup_matrix<float, 8>(0.0f);
  const typename PartView::KeyRow key = view.key_row(slot);
  KVX_UNROLL
  for (int first = 0; first < kKeyWidth; first += kKeyPiece) {
    decode_piece<typename PartView::KeyFormat, KVX_KEY_DIM, kKeyPiece>(key, first, member,
                                                                       shared.piece);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (active) {
      KVX_UNROLL
      for (int i = 0; i < kKeyPiece; i += 8) {
        KVX_UNROLL
        for (int t = 0; t < 4; ++t) {
          simdgroup_load(right, piece + 8 * t * kPieceStride + i, ulong(kPieceStride), ulong2(0, 0),
                         true);
          simdgroup_multiply_accumulate(products[t], queries[(first + i) / 8], right, products[t]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  StagedMatrix weights[4];
  if (active) {
    const int first_score = 8 * simd * kScoreStride;
    KVX_UNROLL
    for (int t = 0; t < 4; ++t) {
      simdgroup_store(products[t], shared.scores + first_score + 8 * t, ulong(kScoreStride));
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    const float keep = weigh(view, shared, member, terms, state);
    const bool rescaled = simd_any(keep != 1.0f);
    KVX_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int column = lane % 4 * 2 + i;
      shared.scores[row * kScoreStride + 32 + column] = column == row % 8 ? keep : 0.0f;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    KVX_UNROLL
    for (int t = 0; t < 4; ++t) {
      simdgroup_load(weights[t], shared.weights + first_score + 8 * t, ulong(kScoreStride));
    }
    if (rescaled) {
      simdgroup_float8x8 diagonal;
      simdgroup_load(diagonal, shared.scores + first_score + 32, ulong(kScoreStride));
      KVX_UNROLL
      for (int i = 0; i < kSliceWidth / 8; ++i) simdgroup_multiply(sums[i], diagonal, sums[i]);
    }
  }

  const typename PartView::ValueRow value = view.value_row(slot);
  KVX_UNROLL
  for (int first = 0; first < kSliceWidth; first += kValuePiece) {
    decode_piece<typename PartView::ValueFormat, KVX_VALUE_DIM, kValuePiece>(value, slice + first,
                                                                             member, shared.piece);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (active) {
      KVX_UNROLL
      for (int i = 0; i < kValuePiece; i += 8) {
        KVX_UNROLL
        for (int t = 0; t < 4; ++t) {
          simdgroup_load(right, piece + 8 * t * kPieceStride + i, ulong(kPieceStride));
          simdgroup_multiply_accumulate(sums[(first + i) / 8], weights[t], right,
                                        sums[(first + i) / 8]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

template <typename PartView>
KVX_INLINE void run_task(thread const PartView& view, device const Task& task, Shared shared,
                         int slice, int simd, int lane, device float* partial) {
  const bool tracks_greatest = KVX_HALVES && has_scales<typename PartView::ValueFormat>();
  StagedMatrix queries[kKeyWidth / 8];
  RowState state = {load_queries(view, shared, simd, lane, queries), -FLT_MAX, 0.0f,
                    tracks_greatest ? 0.0f : 1.0f};
  simdgroup_float8x8 sums[kSliceWidth / 8];
  KVX_UNROLL
  for (int i = 0; i < kSliceWidth / 8; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);
  for (int tile = 0; tile < task.end - task.begin; tile += 32) {
    add_tile(view, shared, task.begin + tile, task.end, slice, simd, lane, queries, state, sums);
  }

  KVX_UNROLL
  for (int i = 0; i < kSliceWidth; i += 8) {
    if (slice + i >= kValueWidth) continue;
    simdgroup_store(sums[i / 8], partial + 8 * simd * kPartialWidth + slice + i,
                    ulong(kPartialWidth));
  }
  state.total += simd_shuffle_xor(state.total, ushort(1));
  state.total += simd_shuffle_xor(state.total, ushort(2));
  if (slice != 0 || lane % 4 != 0) return;
  device float* tail = partial + (8 * simd + lane / 4) * kPartialWidth + kValueWidth;
  tail[0] = state.reference;
  tail[1] = state.total;
  tail[2] = KVX_HALVES ? state.greatest / float(kTopWeight) : 1.0f;
}

static_assert(kPrefillSimdGroups * 32 == 128, "the limit below");
[[max_total_threads_per_threadgroup(128)]]
kernel void prefill(KVX_ATTENTION_ARGUMENTS) {
  threadgroup Staged4 piece[32 * kPieceStride / 4];
  threadgroup float scores[kPrefillRows * kScoreStride];
  threadgroup float scales[2 * 32];
#if KVX_HALVES
  threadgroup Staged weights[kPrefillRows * kScoreStride];
  const Shared shared = {piece, scores, weights, scales};
#else
  const Shared shared = {piece, scores, scores, scales};
#endif

  device const Task& task = tasks[position.x];
  device const Unit& unit = units[task.unit];
  const int head = unit.first_head + int(position.y);
  const int slice = KVX_VALUE_DIM > kValueSlice ? int(position.z) * kValueSlice : 0;
  const int simd = int(simd_index);
  const int lane = lane_of(simd_lane);
  device float* partial = partials + first_partial_of(job, int(position.x), head);
  if (task.part == kStoredPart) {
    run_task(KVX_STORED_VIEW(unit, head), task, shared, slice, simd, lane, partial);
  }
#if KVX_HAS_COPIES
  if (task.part == kCopiesPart) {
    run_task(KVX_COPIES_VIEW(unit, head), task, shared, slice, simd, lane, partial);
  }
#endif
}
