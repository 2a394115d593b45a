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

  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return from_float16(load<Halves>(group + part * sizeof(Halves)));
  }
  KVX_INLINE static void encode(const float* values, std::byte* group) {
    for (int i = 0; i < kValues; i += kLanes) {
      store(group + 2 * i, to_float16(float16_value(load(values + i))));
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
      store(group + 2 * i, __builtin_convertvector(bfloat16_code(load(values + i)), Halves));
    }
  }
};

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
      store(group + i, __builtin_convertvector(fp8_code(load(values + i)), Bytes));
    }
  }
};

}  // namespace kvx::KVX_ISA
