// How attention reads stored values, four at a time. decode_four has a tuned overload for some
// formats, and goes through the codec's own decode for the others.
#pragma once

#include "formats/list.h"
#include "metal/shaders/numbers.metal"

// Gives the values [i, i + 4) of a stored row of `Dim` values, without the row's scale. `i` is a
// multiple of 4, and values past the row's end are 0.
template <int Dim, typename Codec>
KVX_INLINE float4 decode_four(Codec, device const uchar* row, int i) {
  float4 x = float4(0.0f);
  KVX_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (Dim % 4 == 0 || i + j < Dim) x[j] = decode_value<Codec>(row, Dim, i + j);
  }
  return x;
}

// Four codes of one type. `Packed` has the alignment of one, which is all that a caller's pool
// promises.
template <typename One>
struct Quad;
template <>
struct Quad<float> {
  typedef float4 Four;
  typedef packed_float4 Packed;
};
template <>
struct Quad<half> {
  typedef half4 Four;
  typedef packed_half4 Packed;
};
template <>
struct Quad<ushort> {
  typedef ushort4 Four;
  typedef packed_ushort4 Packed;
};
template <>
struct Quad<char> {
  typedef char4 Four;
  typedef packed_char4 Packed;
};

// For the formats in which each value has its own bytes.
template <typename One, int Dim>
KVX_INLINE typename Quad<One>::Four load_codes(device const uchar* row, int i) {
  typedef typename Quad<One>::Four Four;
  typedef typename Quad<One>::Packed Packed;
  if (Dim % 4 == 0) return Four(reinterpret_cast<device const Packed*>(row)[i / 4]);
  Four codes = One(0);
  KVX_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (i + j < Dim) codes[j] = reinterpret_cast<device const One*>(row)[i + j];
  }
  return codes;
}

template <int Dim>
KVX_INLINE float4 decode_four(Float32, device const uchar* row, int i) {
  return load_codes<float, Dim>(row, i);
}

template <int Dim>
KVX_INLINE float4 decode_four(Float16, device const uchar* row, int i) {
  return float4(load_codes<half, Dim>(row, i));
}

template <int Dim>
KVX_INLINE float4 decode_four(BFloat16, device const uchar* row, int i) {
  return as_type<float4>(uint4(load_codes<ushort, Dim>(row, i)) << 16u);
}

template <int Dim>
KVX_INLINE float4 decode_four(Int8, device const uchar* row, int i) {
  return float4(load_codes<char, Dim>(row, i));
}

template <int Dim>
KVX_INLINE float4 decode_four(Fp8, device const uchar* row, int i) {
  const short4 bits = Fp8::float16_bits(short4(load_codes<char, Dim>(row, i)));
  return float4(as_type<half4>(bits)) * float(Fp8::kFloat16Factor);
}

template <int Dim>
KVX_INLINE float4 decode_four(Q8_0, device const uchar* row, int i) {
  device const uchar* group = row + i / kGroupValues * Q8_0::kGroupBytes;
  device const uchar* at = group + Q8_0::kHeaderBytes + i % kGroupValues;
  const char4 codes = *reinterpret_cast<device const packed_char4*>(at);
  return float4(codes) * load_float16(group + Q8_0::kFactorAt);
}

template <int Dim>
KVX_INLINE float4 decode_four(Q4_0, device const uchar* row, int i) {
  device const uchar* group = row + i / kGroupValues * Q4_0::kGroupBytes;
  const uchar4 pairs = *reinterpret_cast<device const packed_uchar4*>(group + Q4_0::byte_of(i));
  const uchar4 codes = (pairs >> uchar(Q4_0::shift_of(i % kGroupValues))) & uchar(15);
  const float factor = load_float16(group + Q4_0::kFactorAt);
  return (float4(codes) - float(Q4_0::kZeroCode)) * factor;
}

template <int Dim>
KVX_INLINE float4 decode_four(Int4, device const uchar* row, int i) {
  constexpr bool kOneGroup = is_one_group(Int4::kRowShape, Dim);
  device const uchar* group = kOneGroup ? row : row + i / kGroupValues * Int4::kGroupBytes;
  const uint four = load_uint16(group + Int4::byte_of(kOneGroup ? i : i % kGroupValues));
  const uint4 codes = uint4(four, four >> 4, four >> 8, four >> 12) & 15u;
  float4 x = fma(float4(codes), float4(load_float16(group + Int4::kStepAt)),
                 float4(load_float16(group + Int4::kOffsetAt)));
  KVX_UNROLL
  for (int j = 1; j < 4; ++j) {
    if (Dim % 4 != 0 && i + j >= Dim) x[j] = 0.0f;
  }
  return x;
}

template <int Dim>
KVX_INLINE float4 decode_four(Kv4, Kv4::Row row, int i) {
  if (Dim % 4 != 0) {
    float4 x = float4(0.0f);
    KVX_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (i + j < Dim) x[j] = row.value(i + j);
    }
    return x;
  }
  // Four channels of a key are one word. Those of a value are one byte of each of four words.
  uint4 pairs;
  if (row.cohorts.of_values != 0) {
    device const uchar* words = row.record + row.cohorts.code_at(row.member & ~3, i);
    pairs = *reinterpret_cast<device const uint4*>(words) >> uint(8 * (row.member & 3));
  } else {
    device const uchar* at = row.record + row.cohorts.code_at(row.member, i);
    const uint word = *reinterpret_cast<device const uint*>(at);
    pairs = uint4(word, word >> 8, word >> 16, word >> 24);
  }
  const uint4 codes = (pairs >> uint(i / 16 % 2 * 4)) & 15u;
  const char4 centre = *reinterpret_cast<device const packed_char4*>(row.centre + i);
  return fma(float4(codes) - float(Kv4::kZeroCode), float4(row.scale),
             float4(centre) * row.multiple);
}

// Tells the compiler whether a row is of keys or of values, which kv4 stores differently.
KVX_INLINE device const uchar* of_side(device const uchar* row, bool) { return row; }
KVX_INLINE Kv4::Row of_side(Kv4::Row row, bool of_values) {
  row.cohorts.of_values = int(of_values);
  return row;
}

// What finds a stored row: its address, unless the format is centred.
template <typename Codec>
struct RowOf {
  typedef device const uchar* Type;
};
template <>
struct RowOf<Kv4> {
  typedef Kv4::Row Type;
};

template <typename Codec, int Dim>
KVX_INLINE float4 decode4(typename RowOf<Codec>::Type row, int i) {
  return decode_four<Dim>(Codec(), row, i);
}
