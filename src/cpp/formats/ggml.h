// ggml's Q8_0 and Q4_0: a float16 factor, then 32 codes. The bytes are those of its reference
// quantizer, except that a factor too large for float16 saturates instead of becoming infinite.
#pragma once

#include "formats/codec.h"

namespace KVX_CODEC_NAMESPACE {

// Stores a group's factor at its byte `at`, and returns what to multiply its values by. As in
// ggml, that comes from the factor before it is rounded, and one that overflows gives the code 0.
template <class Group>
KVX_INLINE Floats store_ggml_factor(Group group, int at, Floats factor) {
  group.store(at, to_float16(within_float16(factor)), 1);
  const Floats divisor = magnitude(factor) < 65520.0f ? factor : within_float16(factor);
  const Floats reciprocal = 1.0f / divisor;
  const Floats finite_or_nan = magnitude(reciprocal) > FLT_MAX ? splat(NAN) : reciprocal;
  return factor == 0.0f ? splat(0.0f) : finite_or_nan;
}

struct Q8_0 {
  KVX_FORMAT_NAMES("q8_0", "")
  KVX_CONSTANT Element kCodeType = kU8;
  KVX_CONSTANT RowShape kRowShape = RowShape::kWholeGroups;
  KVX_CONSTANT int kHeaderBytes = 2;
  KVX_CONSTANT int kGroupBytes = kHeaderBytes + kGroupValues;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = false;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  KVX_CONSTANT int kFactorAt = 0;

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    return float(int8_t(group[kHeaderBytes + i])) * load_float16(group + kFactorAt);
  }

  // Ties round away from 0.
  KVX_INLINE static Ints code(Floats scaled) {
    const Floats x = confine(scaled, -127.0f, 127.0f);
    const Ints whole = truncate(x);
    return whole + truncate((x - to_floats(whole)) * 2.0f);
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    const Floats factor = group.greatest_magnitude() / 127.0f;
    const Floats reciprocal = store_ggml_factor(group, kFactorAt, factor);
    for (int i = 0; i < kGroupValues; i += kLanes) {
      const Ints codes = code(group.values(i) * reciprocal);
      group.store(kHeaderBytes + i, to_bytes(codes), kGroupValues - i);
    }
  }
};

// Byte j of the codes holds code j in its low half, and code j + 16 in its high half.
struct Q4_0 {
  KVX_FORMAT_NAMES("q4_0", "")
  KVX_CONSTANT Element kCodeType = kU8;
  KVX_CONSTANT RowShape kRowShape = RowShape::kWholeGroups;
  KVX_CONSTANT int kHeaderBytes = 2;
  KVX_CONSTANT int kGroupBytes = kHeaderBytes + kGroupValues / 2;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = false;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  KVX_CONSTANT int kFactorAt = 0;
  KVX_CONSTANT int kCodeBytes = kGroupBytes - kHeaderBytes;
  KVX_CONSTANT int kZeroCode = 8;

  // Where code `i` lies in a group.
  static KVX_CONSTEXPR int byte_of(int i) { return kHeaderBytes + i % kCodeBytes; }
  static KVX_CONSTEXPR int shift_of(int i) { return i / kCodeBytes * 4; }

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    const int nibble = group[byte_of(i)] >> shift_of(i) & 15;
    return float(nibble - kZeroCode) * load_float16(group + kFactorAt);
  }

  KVX_INLINE static Ints code(Floats scaled) {
    return truncate(confine(scaled + (float(kZeroCode) + 0.5f), 0.0f, 15.0f));
  }

  // The first value of the greatest magnitude, with its sign.
  template <class Group>
  KVX_INLINE static Floats extreme_value(Group group) {
    const Floats greatest = group.greatest_magnitude();
    // An earlier value has a higher rank, and a negative one has an odd rank.
    Floats best_rank = splat(0.0f);
    for (int i = 0; i < kGroupValues; i += kLanes) {
      const Floats x = group.values(i);
      const Floats even_rank = (float(kGroupValues - i) - group.lane_numbers()) * 2.0f;
      const Floats rank_of_x = as_ints(x) < 0 ? even_rank + 1.0f : even_rank;
      best_rank = greater_of(magnitude(x) == greatest ? rank_of_x : splat(0.0f), best_rank);
    }
    const Ints is_negative = truncate(group.fold_max(best_rank)) & 1;
    return is_negative != 0 ? -greatest : greatest;
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    const Floats factor = extreme_value(group) / float(-kZeroCode);
    const Floats reciprocal = store_ggml_factor(group, kFactorAt, factor);
    for (int i = 0; i < kCodeBytes; i += kLanes) {
      const Ints low = code(group.values(i) * reciprocal);
      const Ints high = code(group.values(i + kCodeBytes) * reciprocal);
      group.store(byte_of(i), to_bytes(low | high << 4), kCodeBytes - i);
    }
  }
};

}  // namespace KVX_CODEC_NAMESPACE
