// One row across a SIMD group, where lane l holds the values l, l + 32 and so on, and the codecs.
// Rows are padded with zeros to whole chunks of 32.
#pragma once

#include "metal/shaders/arguments.h"
#include "metal/shaders/numbers.metal"
// It builds on numbers.metal.
#include "formats/rounding.h"

constexpr int chunks_of(int dim) { return (dim + 31) / 32; }

constexpr int row_bytes(int format, int dim) {
  return format == kQ8     ? dim / 32 * 34
         : format == kQ4   ? dim / 32 * 18
         : format == kI4   ? (dim % 32 == 0 ? dim / 32 * 20 : 4 + (dim + 3) / 4 * 2)
         : format == kF32  ? dim * 4
         : format <= kBF16 ? dim * 2
                           : dim;
}

constexpr bool has_scales(int format) { return format == kI8 || format == kE4M3; }

KVX_INLINE int64_t row_offset(constant TensorArgument& rows, int batch, int64_t token, int head) {
  return rows.offset + batch * rows.batch_stride + token * rows.token_stride +
         head * rows.head_stride;
}

// Metal has no 64-bit floats. Numbers too small for a normal float become 0.
inline float from_float64(uint low, uint high) {
  const int exponent = int(high >> 20 & 0x7ffu) - 1023 + 127;
  const uint fraction = (high & 0xfffffu) << 3 | low >> 29;
  uint bits = exponent <= 0 ? 0u : (uint(exponent) << 23 | fraction) + (low >> 28 & 1u);
  if (exponent >= 255) bits = exponent == 1151 && fraction != 0u ? 0x7fc00000u : 0x7f800000u;
  return as_type<float>(bits | (high & 0x80000000u));
}

// A boolean is the term to add to a score.
inline float load_number(device const uchar* at, int64_t type) {
  if (type == kBoolean) return *at != 0 ? 0.0f : -INFINITY;
  if (type == kF16) return float(*reinterpret_cast<device const half*>(at));
  if (type == kBF16) return as_type<float>(uint(*reinterpret_cast<device const ushort*>(at)) << 16);
  device const uint* words = reinterpret_cast<device const uint*>(at);
  return type == kF32 ? as_type<float>(words[0]) : from_float64(words[0], words[1]);
}

inline void store_number(device uchar* at, int64_t type, float x) {
  if (type == kF32) *reinterpret_cast<device float*>(at) = x;
  if (type == kF16) *reinterpret_cast<device half*>(at) = half(float16_value(x));
  if (type == kBF16) *reinterpret_cast<device ushort*>(at) = ushort(bfloat16_code(x));
}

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

// The Walsh-Hadamard transform, in the same steps as formats/rotation.h.
template <int Dim>
KVX_INLINE void rotate_row(thread float* row, int lane) {
  constexpr int kSize = Dim & -Dim;
  const float norm = 1.0f / precise::sqrt(float(kSize));
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
    float x = saturate(row[chunk], FLT_MAX / 2 * norm) * norm;
    KVX_UNROLL
    for (int apart = 1; apart < kSize && apart < 32; apart *= 2) {
      const float other = simd_shuffle_xor(x, ushort(apart));
      x = (lane & apart) != 0 ? other - x : x + other;
    }
    row[chunk] = x;
  }
  KVX_UNROLL
  for (int apart = 1; apart < kSize / 32; apart *= 2) {
    KVX_UNROLL
    for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
      if ((chunk & apart) != 0) continue;
      const float a = row[chunk], b = row[chunk + apart];
      row[chunk] = a + b;
      row[chunk + apart] = a - b;
    }
  }
}

template <typename Four, typename One, int Dim>
KVX_INLINE Four load_codes(device const uchar* row, int i) {
  if (Dim % 4 == 0) return reinterpret_cast<device const Four*>(row)[i / 4];
  Four codes = One(0);
  KVX_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (i + j < Dim) codes[j] = reinterpret_cast<device const One*>(row)[i + j];
  }
  return codes;
}

// The values [i, i + 4) of a stored row, without the row's scale. `i` is a multiple of 4.
template <int Format, int Dim>
KVX_INLINE float4 decode4(device const uchar* row, int i) {
  if (Format == kF32) return load_codes<float4, float, Dim>(row, i);
  if (Format == kF16) return float4(load_codes<half4, half, Dim>(row, i));
  if (Format == kBF16) {
    return as_type<float4>(uint4(load_codes<ushort4, ushort, Dim>(row, i)) << 16u);
  }
  if (Format == kI8) return float4(load_codes<char4, char, Dim>(row, i));
  if (Format == kE4M3) {
    // The bits become a float16's, as in formats/floats.h.
    const short4 bits = short4(load_codes<char4, char, Dim>(row, i)) * short(128);
    return float4(as_type<half4>(bits ^ ((bits + short(0x80)) & short(0x4000)))) * 256.0f;
  }
  if (Format == kI4) {
    device const uchar* group = Dim % 32 == 0 ? row + i / 32 * 20 : row;
    device const half* header = reinterpret_cast<device const half*>(group);
    const uint four =
        reinterpret_cast<device const ushort*>(group + 4)[(Dim % 32 == 0 ? i % 32 : i) / 4];
    float4 x = float4(uint4(four, four >> 4, four >> 8, four >> 12) & 15u) * float(header[0]);
    x += float(header[1]);
    KVX_UNROLL
    for (int j = 1; j < 4; ++j) {
      if (Dim % 4 != 0 && i + j >= Dim) x[j] = 0.0f;
    }
    return x;
  }
  device const uchar* block = row + i / 32 * row_bytes(Format, 32);
  const float factor = float(*reinterpret_cast<device const half*>(block));
  if (Format == kQ8) {
    const char4 codes = *reinterpret_cast<device const packed_char4*>(block + 2 + i % 32);
    return float4(codes) * factor;
  }
  const uchar4 pairs = *reinterpret_cast<device const packed_uchar4*>(block + 2 + i % 16);
  return (float4((pairs >> uchar(i % 32 / 16 * 4)) & uchar(15)) - 8.0f) * factor;
}

template <int Format, int Dim>
KVX_INLINE device const uchar* stored_row(device const uchar* codes, constant PoolArgument& pool,
                                          int slot, int head) {
  return codes + (slot * pool.slot_stride + head * row_bytes(Format, Dim));
}

KVX_INLINE int64_t scale_index(constant PoolArgument& pool, int slot, int head) {
  return int64_t(slot) * pool.scale_slot_stride + head;
}

template <int Format>
KVX_INLINE float row_scale(device const float* scales, constant PoolArgument& pool, int slot,
                           int head) {
  return has_scales(Format) ? scales[scale_index(pool, slot, head)] : 1.0f;
}

template <int Format, int Dim>
KVX_INLINE void decode_row(device const uchar* codes, device const float* scales,
                           constant PoolArgument& pool, int slot, int head, int lane,
                           thread float* row) {
  device const uchar* at = stored_row<Format, Dim>(codes, pool, slot, head);
  const float scale = row_scale<Format>(scales, pool, slot, head);
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Dim); ++chunk) {
    const int i = 32 * chunk + lane;
    const float x = i < Dim ? decode4<Format, Dim>(at, i / 4 * 4)[i % 4] : 0.0f;
    // A product would flush subnormal values to 0.
    row[chunk] = has_scales(Format) && i < Dim ? x * scale : x;
  }
}
