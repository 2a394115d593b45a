// Whole rows, each handled by one warp. A row is in shared memory, padded with zeros to a multiple
// of 32. Lane l alone touches the values l, l + 32 and so on, so rows need no barrier.
#pragma once

#include <type_traits>

#include "cuda/kernels/numbers.cuh"
#include "formats/list.h"

namespace kvx::cuda {

// The first of the `count` rows that this warp has to itself.
KVX_INLINE float* warp_rows(int dim, int count = 1) {
  return reinterpret_cast<float*>(shared_memory()) + warp_index() * count * padded(dim);
}

KVX_INLINE void clear_row(float* row, int dim, float value = 0.0f) {
  for (int i = lane_index(); i < padded(dim); i += kWarp) row[i] = value;
}

// These two convert a row of a caller's tensor, whose items are `stride` bytes apart.
KVX_INLINE void read_row(const uint8_t* at, int64_t stride, int type, int dim, float* row) {
  constexpr int kAtOnce = 4;
  KVX_NO_UNROLL
  for (int first = lane_index(); first < padded(dim); first += kAtOnce * kWarp) {
    float x[kAtOnce];
    with_float_type(type, [&](auto known) {
      KVX_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        x[j] = load_number(at + lesser(first + j * kWarp, dim - 1) * stride, known.value);
      }
    });
    KVX_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      const int i = first + j * kWarp;
      if (i < padded(dim)) row[i] = i < dim ? x[j] : 0.0f;
    }
  }
}

KVX_INLINE void write_row(uint8_t* at, int64_t stride, int type, int dim, const float* row) {
  KVX_NO_UNROLL
  for (int i = lane_index(); i < dim; i += kWarp) store_number(at + i * stride, type, row[i]);
}

KVX_CALLED void rotate_row(float* row, int dim) {
  rotate_chunks<Warp>(row + lane_index(), dim, lane_index());
}

KVX_INLINE int64_t slot_offset(const StoredArgument& stored, Slot slot) {
  return slot.block * stored.block_stride + slot.offset * stored.slot_stride;
}

KVX_INLINE uint8_t* codes_at(const StoredArgument& stored, Slot slot, int head) {
  return stored.codes + (slot_offset(stored, slot) + head * stored.head_stride);
}

KVX_INLINE float* scale_at(const StoredArgument& stored, Slot slot, int head) {
  return stored.scales +
         (slot.block * stored.scale_block_stride + slot.offset * stored.scale_slot_stride + head);
}

KVX_INLINE bool has_token_scales(const StoredArgument& stored) {
  return stored.scale_slot_stride != 0;
}

KVX_INLINE bool is_centred(const StoredArgument& stored) { return stored.cohorts.tokens != 0; }

KVX_INLINE int64_t slot_number(const StoredArgument& stored, Slot slot) {
  return int64_t{slot.block} * stored.block_size + slot.offset;
}

KVX_INLINE CentredLane<Warp> centred_lane(const StoredArgument& stored, const uint8_t* frame,
                                          int head) {
  return {stored.cohorts, frame, head, lane_index(), stored.rotated != 0};
}

// Only a centred format has a balance.
KVX_CALLED void divide_by_balance(const StoredArgument& stored, const uint8_t* frame, int head,
                                  float* row) {
  if (is_centred(stored)) centred_lane(stored, frame, head).apply_balance(row + lane_index(), true);
}

// The values of kvx::Format, whose header is not for nvcc.
#define KVX_FORMAT_NUMBER(Codec) k##Codec,
enum class FormatNumber : int32_t { KVX_FORMATS(KVX_FORMAT_NUMBER) };

// Returns body(codec) for the format's codec. The format is the same for all threads, so one kernel
// serves all formats at no cost. Centred rows have no codec of this kind, and are floats once read.
template <class Body>
KVX_INLINE auto with_codec(int format, const Body& body) {
#define KVX_CODEC_CASE(Codec)  \
  case FormatNumber::k##Codec: \
    return body(std::conditional_t<Codec::kRowShape == RowShape::kCohorts, Float32, Codec>{});
  switch (static_cast<FormatNumber>(format)) { KVX_FORMATS(KVX_CODEC_CASE) }
  __builtin_unreachable();
}

KVX_INLINE int code_type_of(int format) {
  return with_codec(format, [](auto codec) { return int{decltype(codec)::kCodeType}; });
}

// The row stays balanced and rotated, if it was stored so.
KVX_CALLED void decode_row(const StoredArgument& stored, const uint8_t* frame, Slot slot, int head,
                           float* row) {
  if (is_centred(stored)) {
    return centred_lane(stored, frame, head)
        .decode(stored.codes, slot_number(stored, slot), row + lane_index());
  }
  const uint8_t* const codes = codes_at(stored, slot, head);
  const float scale = stored.scales ? *scale_at(stored, slot, head) : 1.0f;
  const auto value = [&](int i) {
    return with_codec(stored.format, [&](auto codec) {
      return decode_value<decltype(codec)>(codes, stored.dim, i);
    });
  };
  KVX_NO_UNROLL
  for (int i = lane_index(); i < padded(stored.dim); i += kWarp) {
    row[i] = i < stored.dim ? value(i) * scale : 0.0f;
  }
}

// Gives the values that a row stands for.
KVX_INLINE void read_stored_row(const StoredArgument& stored, const uint8_t* frame, Slot slot,
                                int head, float* row) {
  decode_row(stored, frame, slot, head, row);
  if (stored.rotated) rotate_row(row, stored.dim);
  divide_by_balance(stored, frame, head, row);
}

// Changes `row`, which is already rotated if need be.
KVX_INLINE void encode_row(const StoredArgument& stored, Slot slot, int head, float* row) {
  uint8_t* const codes = codes_at(stored, slot, head);
  float* const scale = scale_at(stored, slot, head);
  with_codec(stored.format, [&](auto codec) {
    encode_chunks<decltype(codec), Warp>(row + lane_index(), stored.dim, lane_index(), codes, scale,
                                         has_token_scales(stored));
  });
}

}  // namespace kvx::cuda
