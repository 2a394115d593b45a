// What formats/rounding.h builds on, for single numbers.
#pragma once

#include "base/portable.h"

#define KVX_UNROLL _Pragma("clang loop unroll(full)")

typedef float Floats;
typedef int Ints;
typedef uint Bits;

KVX_INLINE uint as_bits(float x) { return as_type<uint>(x); }
KVX_INLINE int as_ints(float x) { return as_type<int>(x); }
KVX_INLINE float splat(float x) { return x; }
KVX_INLINE float to_floats(int x) { return float(x); }
KVX_INLINE int truncate(float x) { return int(x); }
KVX_INLINE int round_to_even(float x) { return int(rint(x)); }
KVX_INLINE float magnitude(float x) { return fabs(x); }

// Brings finite values within the limit, and leaves infinities and NaN.
KVX_INLINE float saturate(float x, float limit) {
  return fabs(x) > limit && fabs(x) <= FLT_MAX ? copysign(limit, x) : x;
}

// NaN becomes 0.
KVX_INLINE float confine(float x, float low, float high) {
  return x == x ? fmin(fmax(x, low), high) : 0.0f;
}

// The greatest magnitude in a SIMD group, or NaN: as integers, NaNs are greater than infinity.
KVX_INLINE float greatest_of_lanes(uint bits) {
  return as_type<float>(simd_max(bits & 0x7fffffffu));
}
