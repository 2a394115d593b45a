// float32, float16, bfloat16 and fp8. Ties round to even, and finite values saturate.
#pragma once

#include "formats/codec.h"

namespace kvx::KVX_ISA {

struct Float32 : ElementCodec<4> {
  static constexpr Format kFormat = Format::kFloat32;

  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return load(group + part * sizeof(Floats));
  }
  KVX_INLINE static void encode(const float* values, std::byte* group) {
    std::memcpy(group, values, kBytes);
  }
};

struct Float16 : ElementCodec<2> {
  static constexpr Format kFormat = Format::kFloat16;
  static constexpr float kGreatest = 65504;

  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return from_float16(load<Halves>(group + part * sizeof(Halves)));
  }
  KVX_INLINE static void encode(const float* values, std::byte* group) {
    for (int i = 0; i < kValues; i += kLanes) {
      store(group + 2 * i, to_float16(saturate(load(values + i), kGreatest)));
    }
  }
};

struct BFloat16 : ElementCodec<2> {
  static constexpr Format kFormat = Format::kBFloat16;

  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return (Floats)(widen(load<Halves>(group + part * sizeof(Halves))) << 16);
  }
  KVX_INLINE static void encode(const float* values, std::byte* group) {
    for (int i = 0; i < kValues; i += kLanes) {
      const Floats x = saturate(load(values + i), 0x1.fep127f);
      const Bits bits = (Bits)x;
      const Bits rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
      store(group + 2 * i, __builtin_convertvector(rounded >> 16, Halves));
    }
  }
};

// e4m3fn: it has no infinities, so those saturate too.
struct Fp8 : ElementCodec<1> {
  static constexpr Format kFormat = Format::kFp8;
  // The bits become a float16's, whose exponent bias is 8 more.
  static constexpr float kUnit = 256;

  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    Shorts bits = load_int8_as_shorts(group + part / 2 * 2 * kLanes) * 128;
    // The exponent's top bit now repeats the sign. This leaves in it the carry of adding 1 to the
    // code, which only the code for NaN has.
    bits ^= (bits + 0x80) & 0x4000;
    return from_float16(load<Halves>(reinterpret_cast<const Halves*>(&bits) + part % 2));
  }
  KVX_INLINE static void encode(const float* values, std::byte* group) {
    for (int i = 0; i < kValues; i += kLanes) {
      const Floats x = load(values + i), size = clamp(magnitude(x), 0, 448);
      const Ints bits = (Ints)size;
      const Ints normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
      const Ints code =
          (size < 0x1p-6f ? round_to_even(size * 512.0f) : normal) | ((x != x) & 0x7f);
      store(group + i, __builtin_convertvector(code | ((Ints)x >> 24 & 0x80), Bytes));
    }
  }
};

}  // namespace kvx::KVX_ISA
