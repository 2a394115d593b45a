// float32, float16, bfloat16 and fp8. Ties round to even, and finite values saturate.
#pragma once

#include "formats/codec.h"

namespace KVX_CODEC_NAMESPACE {

struct Float32 {
  KVX_FORMAT_NAMES("float32", "f32 fp32")
  KVX_CONSTANT Element kCodeType = kF32;
  KVX_CONSTANT RowShape kRowShape = RowShape::kAnySize;
  KVX_CONSTANT int kHeaderBytes = 0;
  KVX_CONSTANT int kGroupBytes = 4 * kGroupValues;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = false;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    return as_float(load_uint32(group + 4 * i));
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    for (int i = 0; i < group.count; i += kLanes) {
      group.store(4 * i, group.values(i), group.count - i);
    }
  }
};

struct Float16 {
  KVX_FORMAT_NAMES("float16", "f16 fp16 half")
  KVX_CONSTANT Element kCodeType = kF16;
  KVX_CONSTANT RowShape kRowShape = RowShape::kAnySize;
  KVX_CONSTANT int kHeaderBytes = 0;
  KVX_CONSTANT int kGroupBytes = 2 * kGroupValues;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = false;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    return load_float16(group + 2 * i);
  }

  KVX_INLINE static Halves code(Floats x) { return to_float16(within_float16(x)); }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    for (int i = 0; i < group.count; i += kLanes) {
      group.store(2 * i, code(group.values(i)), group.count - i);
    }
  }
};

struct BFloat16 {
  KVX_FORMAT_NAMES("bfloat16", "bf16")
  KVX_CONSTANT Element kCodeType = kBF16;
  KVX_CONSTANT RowShape kRowShape = RowShape::kAnySize;
  KVX_CONSTANT int kHeaderBytes = 0;
  KVX_CONSTANT int kGroupBytes = 2 * kGroupValues;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = false;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    return as_float(uint32_t(load_uint16(group + 2 * i)) << 16);
  }

  KVX_INLINE static Halves code(Floats value) {
    const Floats x = saturate(value, 3.38953139e38f);
    const Bits bits = as_bits(x);
    const Bits rounded = bits + 0x7fff + (bits >> 16 & 1);
    const Bits quiet_nan = bits | 0x400000;
    return to_halves((x == x ? rounded : quiet_nan) >> 16);
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    for (int i = 0; i < group.count; i += kLanes) {
      group.store(2 * i, code(group.values(i)), group.count - i);
    }
  }
};

// e4m3fn. It has no infinities, so those saturate too.
struct Fp8 {
  KVX_FORMAT_NAMES("fp8", "e4m3 fp8_e4m3 float8_e4m3fn")
  KVX_CONSTANT Element kCodeType = kE4M3;
  KVX_CONSTANT RowShape kRowShape = RowShape::kAnySize;
  KVX_CONSTANT int kHeaderBytes = 0;
  KVX_CONSTANT int kGroupBytes = kGroupValues;
  KVX_CONSTANT Scaling kScaling = Scaling::kOne;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = false;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  // A code is decoded by way of float16, whose exponent bias is 8 more.
  KVX_CONSTANT float kFloat16Factor = 256.0f;

  // Turns sign-extended codes into the bits of float16. It takes signed integers of 16 or more
  // bits, or a vector of them.
  template <class Signed>
  KVX_INLINE static Signed float16_bits(Signed codes) {
    const Signed bits = codes * short(128);
    // The exponent's top bit repeats the sign here. This replaces it with the carry of adding 1 to
    // the code, which only the code for NaN has.
    return bits ^ ((bits + short(0x80)) & short(0x4000));
  }

  KVX_INLINE static float value_of(int8_t code) {
    return half_as_float(uint16_t(float16_bits(int(code)))) * kFloat16Factor;
  }

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    return value_of(int8_t(group[i]));
  }

  KVX_INLINE static Bytes code(Floats x) {
    const Floats size = confine(magnitude(x), 0.0f, 448.0f);
    const Ints bits = as_ints(size);
    const Ints normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const Ints unsigned_code = size < 0.015625f ? round_to_even(size * 512.0f) : normal;
    const Ints sign = as_ints(x) >> 24 & 0x80;
    return to_bytes((x == x ? unsigned_code : unsigned_code | 0x7f) | sign);
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    for (int i = 0; i < group.count; i += kLanes) {
      group.store(i, code(group.values(i)), group.count - i);
    }
  }
};

}  // namespace KVX_CODEC_NAMESPACE
