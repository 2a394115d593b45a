// Single numbers, and numbers across a SIMD group.
#pragma once

#include "formats/centred_warp.h"
#include "formats/floats.h"

#define KVX_UNROLL _Pragma("clang loop unroll(full)")

// What formats/lanes.h leaves to each GPU.
namespace kvx {

KVX_INLINE uint as_bits(float x) { return as_type<uint>(x); }
KVX_INLINE float as_float(uint bits) { return as_type<float>(bits); }
KVX_INLINE ushort to_float16(float x) { return as_type<ushort>(half(x)); }
KVX_INLINE float from_float16(ushort bits) { return float(as_type<half>(bits)); }

}  // namespace kvx

using namespace kvx;

// What formats/warp.h needs of a SIMD group whose lanes hold their chunks in arrays.
struct Warp {
  KVX_CONSTANT int kChunkStride = 1;

  template <typename T>
  KVX_INLINE static T shuffle(T x, int lane) {
    return simd_shuffle(x, ushort(lane));
  }
  KVX_INLINE static float shuffle_xor(float x, int mask) {
    return simd_shuffle_xor(x, ushort(mask));
  }
  template <typename T>
  KVX_INLINE static T fold_max(T x) {
    return simd_max(x);
  }
  KVX_INLINE static int fold_sum(int x) { return simd_sum(x); }
  KVX_INLINE static bool any(bool condition) { return simd_any(condition); }
  KVX_INLINE static float square_root(float x) { return precise::sqrt(x); }
};

// e^x for x up to 0. Results under 1e-30 count for nothing in a softmax.
KVX_INLINE float softmax_exp(float x) { return x < -69.0f ? 0.0f : fast::exp(x); }

// Metal has no 64-bit floats. Numbers too small for a normal float become 0.
inline float from_float64(uint low, uint high) {
  const int exponent = int(high >> 20 & 0x7ffu) - 1023 + 127;
  const uint fraction = (high & 0xfffffu) << 3 | low >> 29;
  uint bits = exponent <= 0 ? 0u : (uint(exponent) << 23 | fraction) + (low >> 28 & 1u);
  if (exponent >= 255) bits = exponent == 1151 && fraction != 0u ? 0x7fc00000u : 0x7f800000u;
  return as_type<float>(bits | (high & 0x80000000u));
}

// Loads a float or a boolean. A boolean becomes the term that a mask adds to a score.
inline float load_number(device const uchar* at, int64_t type) {
  if (type == kBoolean) return *at != 0 ? 0.0f : -INFINITY;
  if (type == kF16) return Float16::decode(at, 0);
  if (type == kBF16) return BFloat16::decode(at, 0);
  if (type == kF32) return Float32::decode(at, 0);
  return from_float64(load_uint32(at), load_uint32(at + 4));
}

inline void store_number(device uchar* at, int64_t type, float x) {
  if (type == kF32) *reinterpret_cast<device float*>(at) = x;
  if (type == kF16) *reinterpret_cast<device ushort*>(at) = Float16::code(x);
  if (type == kBF16) *reinterpret_cast<device ushort*>(at) = BFloat16::code(x);
}
