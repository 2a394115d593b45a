// One row across a SIMD group, in the chunks of formats/warp.h: lane l holds the values l, l + 32
// and so on, padded with zeros.
#pragma once

#include "metal/shaders/arguments.h"
#include "metal/shaders/loads.metal"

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

template <typename Codec, int Dim>
KVX_INLINE device const uchar* stored_row(device const uchar* codes,
                                          constant StoredArgument& stored, int slot, int head) {
  return codes + (slot * stored.slot_stride + head * row_bytes<Codec>(Dim));
}

KVX_INLINE int64_t scale_index(constant StoredArgument& stored, int slot, int head) {
  return int64_t(slot) * stored.scale_slot_stride + head;
}

template <typename Codec>
KVX_INLINE float row_scale(device const float* scales, constant StoredArgument& stored, int slot,
                           int head) {
  return has_scales<Codec>() ? scales[scale_index(stored, slot, head)] : 1.0f;
}

// The row stays rotated, if it was stored so.
template <typename Codec, int Dim>
KVX_INLINE void decode_row(device const uchar* codes, device const float* scales,
                           constant StoredArgument& stored, int slot, int head, int lane,
                           thread float* row) {
  device const uchar* at = stored_row<Codec, Dim>(codes, stored, slot, head);
  const float scale = row_scale<Codec>(scales, stored, slot, head);
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
    const int i = 32 * chunk + lane;
    const float x = i < Dim ? decode_value<Codec>(at, Dim, i) : 0.0f;
    // Multiplying by 1 is no substitute for this test, as it would flush subnormal values to 0.
    row[chunk] = has_scales<Codec>() && i < Dim ? x * scale : x;
  }
}
