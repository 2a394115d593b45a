// One row across a SIMD group, in the chunks of formats/warp.h: lane l holds the values l, l + 32
// and so on, padded with zeros.
#pragma once

#include "metal/shaders/arguments.h"
#include "metal/shaders/loads.metal"

// Only a caller's pool can have gaps between its blocks.
constant bool kHasBlockGaps [[function_constant(3)]];
static_assert(kBlockGapOption == 3, "the index above");

// These two convert a row of a caller's tensor.
template <int Dim>
KVX_INLINE void read_row(device const uchar* at, constant TensorArgument& rows, int lane,
                         thread float* row) {
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
    const int i = 32 * chunk + lane;
    row[chunk] = i < Dim ? load_number(at + i * rows.dim_stride, rows.type) : 0.0f;
  }
}

template <int Dim>
KVX_INLINE void write_row(device uchar* at, constant TensorArgument& rows, int lane,
                          thread const float* row) {
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
    const int i = 32 * chunk + lane;
    if (i < Dim) store_number(at + i * rows.dim_stride, rows.type, row[chunk]);
  }
}

template <int Dim>
KVX_INLINE void rotate_row(thread float* row, int lane) {
  rotate_chunks<Warp>(row, Dim, lane);
}

template <typename Codec>
constexpr bool has_scales() {
  return Codec::kScaling != Scaling::kNone;
}

// The codes of a layer's keys or values, and the frame of one sequence there.
struct Plane {
  device const uchar* codes;
  device const uchar* frame;
};

// With the size as a constant, the loops over a row unroll.
template <int Dim>
KVX_INLINE Cohorts cohorts_of(constant StoredArgument& stored) {
  const Cohorts cohorts = {stored.cohorts.tokens, stored.cohorts.heads, Dim,
                           stored.cohorts.of_values, stored.cohorts.frame_start};
  return cohorts;
}

template <int Dim>
KVX_INLINE CentredLane<Warp> centred_lane(constant StoredArgument& stored,
                                          device const uchar* frame, int head, int lane) {
  const CentredLane<Warp> result = {cohorts_of<Dim>(stored), frame, head, lane,
                                    stored.rotated != 0};
  return result;
}

// Only a centred format has a balance.
template <typename Codec, int Dim>
KVX_INLINE void divide_by_balance(constant StoredArgument& stored, device const uchar* frame,
                                  int head, int lane, thread float* row) {
  if (Codec::kRowShape == RowShape::kCohorts)
    centred_lane<Dim>(stored, frame, head, lane).apply_balance(row, true);
}

KVX_INLINE int64_t row_offset(constant StoredArgument& stored, int slot, int head) {
  const int64_t gaps = kHasBlockGaps ? slot / stored.block_size * stored.block_gap : int64_t(0);
  return stored.start + gaps + slot * stored.slot_stride + head * stored.head_stride;
}

template <int Dim, typename Codec>
KVX_INLINE device const uchar* stored_row(Codec, Plane plane, constant StoredArgument& stored,
                                          int slot, int head) {
  return plane.codes + row_offset(stored, slot, head);
}

template <int Dim>
KVX_INLINE Kv4::Row stored_row(Kv4, Plane plane, constant StoredArgument& stored, int slot,
                               int head) {
  return Kv4::row_in(plane.codes, cohorts_of<Dim>(stored), plane.frame, slot, head);
}

template <int Dim, typename Codec>
KVX_INLINE float stored_value(Codec, device const uchar* row, int i) {
  return decode_value<Codec>(row, Dim, i);
}

template <int Dim>
KVX_INLINE float stored_value(Kv4, Kv4::Row row, int i) {
  return row.value(i);
}

KVX_INLINE int64_t scale_index(constant StoredArgument& stored, int slot, int head) {
  const int64_t gaps =
      kHasBlockGaps ? slot / stored.block_size * stored.scale_block_gap : int64_t(0);
  return stored.scale_start + gaps + slot * stored.scale_slot_stride + head;
}

template <typename Codec>
KVX_INLINE float row_scale(device const float* scales, constant StoredArgument& stored, int slot,
                           int head) {
  return has_scales<Codec>() ? scales[scale_index(stored, slot, head)] : 1.0f;
}

// The row stays balanced and rotated, if it was stored so.
template <typename Codec, int Dim>
KVX_INLINE void decode_row(Plane plane, device const float* scales, constant StoredArgument& stored,
                           int slot, int head, int lane, thread float* row) {
  const typename RowOf<Codec>::Type at = stored_row<Dim>(Codec(), plane, stored, slot, head);
  const float scale = row_scale<Codec>(scales, stored, slot, head);
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
    const int i = 32 * chunk + lane;
    const float x = i < Dim ? stored_value<Dim>(Codec(), at, i) : 0.0f;
    // Multiplying by 1 is no substitute for this test, as it would flush subnormal values to 0.
    row[chunk] = has_scales<Codec>() && i < Dim ? x * scale : x;
  }
}
