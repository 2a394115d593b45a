// How attention reads stored values from shared memory, eight at a time. decode_eight has a tuned
// overload for some formats, and goes through the codec's own decode for the others.
#pragma once

#include "cuda/kernels/rows.cuh"

namespace kvx::cuda {

// A warp's tokens in one stage of shared memory.
struct Piece {
  KVX_INLINE const uint8_t* row(int token) const { return rows + token * stride; }

  // Where the group with value `i` starts.
  template <class Codec>
  KVX_INLINE const uint8_t* group(int token, int i) const {
    return row(token) + i / kGroupValues * Codec::kGroupBytes;
  }

  const uint8_t* rows;
  int stride;
  const uint32_t* headers;  // each token's scale or, for OneGroup, its header
};

// Stands for a codec when a whole row is one group. A piece then has only codes in its rows.
template <class Codec>
struct OneGroup {
  static_assert(Codec::kHeaderBytes == sizeof(uint32_t) && Codec::kScaling == Scaling::kNone,
                "the header of a whole row takes the place of its scale in Piece::headers");
};

// Calls body(loads) with what decode_eight takes for these rows: their codec, or OneGroup of it.
template <class Body>
KVX_INLINE void with_loads(const StoredArgument& stored, const Body& body) {
  with_codec(stored.format, [&](auto codec) {
    using Codec = decltype(codec);
    static_assert(Codec::kRowShape == RowShape::kAnySize || 2 * Codec::kGroupBytes + 15 <= 256,
                  "a piece of two groups, which may lie askew, must fit in 256 bytes");
    if constexpr (Codec::kRowShape == RowShape::kGroupsOrOne) {
      if (is_one_group(Codec::kRowShape, stored.dim)) return body(OneGroup<Codec>{});
    }
    body(codec);
  });
}

// Whether a format's values may have more bits than the tensor cores keep.
template <class Loads>
inline constexpr bool kHasLowPart = true;
template <>
inline constexpr bool kHasLowPart<Float16> = false;
template <>
inline constexpr bool kHasLowPart<BFloat16> = false;
template <>
inline constexpr bool kHasLowPart<Int8> = false;
template <>
inline constexpr bool kHasLowPart<Fp8> = false;

// Gives the values [i, i + 8) of a token's piece, without the row's scale. `i` is a multiple of 8.
template <class Codec>
KVX_INLINE void decode_eight(Codec, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint8_t* const group = piece.group<Codec>(token, i);
  KVX_UNROLL
  for (int j = 0; j < 8; ++j) x[j] = Codec::decode(group, i % kGroupValues + j);
}

template <class Codec>
KVX_INLINE void decode_eight(OneGroup<Codec>, const Piece&, int, int, float (&)[8]) {
  static_assert(sizeof(Codec) == 0,
                "RowShape::kGroupsOrOne needs its own overload of decode_eight");
}

// A byte of `word`, less `bias`. This avoids the slow conversion from integers.
KVX_INLINE float byte_value(uint32_t word, int byte, float bias) {
  return as_float(__byte_perm(word, 0x4b000000u, 0x7440 + byte)) - (8388608.0f + bias);
}

KVX_INLINE void decode_eight(Float32, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint4 a = load<uint4>(piece.row(token) + 4 * i);
  const uint4 b = load<uint4>(piece.row(token) + 4 * i + 16);
  const uint32_t words[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  KVX_UNROLL
  for (int j = 0; j < 8; ++j) x[j] = as_float(words[j]);
}

KVX_INLINE void decode_eight(Float16, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint4 a = load<uint4>(piece.row(token) + 2 * i);
  const uint32_t words[4] = {a.x, a.y, a.z, a.w};
  KVX_UNROLL
  for (int j = 0; j < 4; ++j) {
    x[2 * j] = from_float16(words[j]);
    x[2 * j + 1] = from_float16(words[j] >> 16);
  }
}

KVX_INLINE void decode_eight(BFloat16, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint4 a = load<uint4>(piece.row(token) + 2 * i);
  const uint32_t words[4] = {a.x, a.y, a.z, a.w};
  KVX_UNROLL
  for (int j = 0; j < 4; ++j) {
    x[2 * j] = as_float(words[j] << 16);
    x[2 * j + 1] = as_float(words[j] & ~0xffffu);
  }
}

KVX_INLINE void decode_eight(Int8, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint2 a = load<uint2>(piece.row(token) + i);
  KVX_UNROLL
  for (int j = 0; j < 8; ++j) {
    const uint32_t word = j < 4 ? a.x : a.y;
    x[j] = byte_value(word ^ 0x80808080u, j % 4, 128);
  }
}

KVX_INLINE void decode_eight(Fp8, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint2 a = load<uint2>(piece.row(token) + i);
  KVX_UNROLL
  for (int j = 0; j < 8; ++j) {
    const uint32_t word = j < 4 ? a.x : a.y;
    x[j] = Fp8::value_of(static_cast<int8_t>(word >> j % 4 * 8));
  }
}

KVX_INLINE void decode_eight(Q8_0, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint8_t* const group = piece.group<Q8_0>(token, i);
  const float factor = load_float16(group + Q8_0::kFactorAt);
  KVX_UNROLL
  for (int j = 0; j < 8; j += 2) {
    const uint32_t codes = load_uint16(group + Q8_0::kHeaderBytes + i % kGroupValues + j) ^ 0x8080u;
    x[j] = byte_value(codes, 0, 128) * factor;
    x[j + 1] = byte_value(codes, 1, 128) * factor;
  }
}

KVX_INLINE void decode_eight(Q4_0, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint8_t* const group = piece.group<Q4_0>(token, i);
  const float factor = load_float16(group + Q4_0::kFactorAt);
  KVX_UNROLL
  for (int j = 0; j < 8; j += 2) {
    const uint32_t two_bytes = load_uint16(group + Q4_0::byte_of(i) + j);
    const uint32_t codes = two_bytes >> Q4_0::shift_of(i % kGroupValues) & 0x0f0fu;
    x[j] = byte_value(codes, 0, Q4_0::kZeroCode) * factor;
    x[j + 1] = byte_value(codes, 1, Q4_0::kZeroCode) * factor;
  }
}

KVX_INLINE void decode_eight_int4(uint32_t header, uint32_t codes, float (&x)[8]) {
  const float step = from_float16(header >> 8 * Int4::kStepAt);
  const float offset = from_float16(header >> 8 * Int4::kOffsetAt);
  KVX_UNROLL
  for (int j = 0; j < 8; ++j) {
    x[j] = fmaf(byte_value(codes >> Int4::shift_of(j) & 0x0f0f0f0fu, j / 2, 0), step, offset);
  }
}

KVX_INLINE void decode_eight(Int4, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint8_t* const group = piece.group<Int4>(token, i);
  decode_eight_int4(load_uint32(group), load_uint32(group + Int4::byte_of(i % kGroupValues)), x);
}

KVX_INLINE void decode_eight(OneGroup<Int4>, const Piece& piece, int token, int i, float (&x)[8]) {
  const uint8_t* const codes = piece.row(token) + (Int4::byte_of(i) - Int4::kHeaderBytes);
  decode_eight_int4(piece.headers[token], load_uint32(codes), x);
}

}  // namespace kvx::cuda
