// Single numbers, and numbers across a warp.
#pragma once

#include <type_traits>

#include "cuda/kernels/arguments.h"
#include "formats/centred_warp.h"
#include "formats/floats.h"

// What formats/lanes.h leaves to each GPU.
namespace kvx {

KVX_INLINE uint32_t as_bits(float x) { return __float_as_uint(x); }
KVX_INLINE float as_float(uint32_t bits) { return __uint_as_float(bits); }
KVX_INLINE uint16_t to_float16(float x) { return cuda::narrow_to_float16(x); }
KVX_INLINE float from_float16(uint16_t bits) { return cuda::widen_float16(bits); }

}  // namespace kvx

namespace kvx::cuda {

template <class T>
KVX_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
KVX_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
KVX_INLINE T load(const void* at) {
  return *static_cast<const T*>(at);
}
template <class T>
KVX_INLINE void store(void* at, T value) {
  *static_cast<T*>(at) = value;
}

// Loads a float or a boolean. A boolean becomes the term that a mask adds to a score.
KVX_INLINE float load_number(const uint8_t* at, int type) {
  if (type == kF32) return Float32::decode(at, 0);
  if (type == kF16) return Float16::decode(at, 0);
  if (type == kBF16) return BFloat16::decode(at, 0);
  if (type == kBoolean) return *at ? 0.0f : -INFINITY;
  return static_cast<float>(load<double>(at));
}

// Calls body(type) with the type of a tensor of floats as a constant. A loop in the body then has
// no branch between its loads, so they are all on their way at once.
template <class Body>
KVX_INLINE void with_float_type(int type, const Body& body) {
  if (type == kF32) return body(std::integral_constant<int, kF32>{});
  if (type == kF16) return body(std::integral_constant<int, kF16>{});
  body(std::integral_constant<int, kBF16>{});
}

// The same for any type that load_number takes.
template <class Body>
KVX_INLINE void with_number_type(int type, const Body& body) {
  if (type == kBoolean) return body(std::integral_constant<int, kBoolean>{});
  if (type == kF64) return body(std::integral_constant<int, kF64>{});
  with_float_type(type, body);
}

KVX_INLINE void store_number(uint8_t* at, int type, float x) {
  if (type == kF32) return store(at, x);
  store(at, type == kF16 ? Float16::code(x) : BFloat16::code(x));
}

// Copies 1, 2, 4, 8 or 16 aligned bytes.
KVX_INLINE void copy_unit(uint8_t* to, const uint8_t* from, int unit) {
  if (unit == 16) return store(to, load<uint4>(from));
  if (unit == 8) return store(to, load<uint2>(from));
  if (unit == 4) return store(to, load<uint32_t>(from));
  if (unit == 2) return store(to, load<uint16_t>(from));
  *to = *from;
}

// e^x for x up to 0. Results under 1e-30 count for nothing in a softmax.
KVX_INLINE float softmax_exp(float x) { return x < -69.0f ? 0.0f : __expf(x); }

inline constexpr unsigned kAllLanes = 0xffffffff;

KVX_INLINE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }
KVX_INLINE int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }
// The compiler knows that all lanes have the same result, and so that they stay together in a
// branch on it. Without that, it guards each exchange in the branch.
KVX_INLINE int common_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }
KVX_INLINE int warp_count() { return static_cast<int>(blockDim.x / kWarp); }
// The lane is 4 * quad_index() + lane_in_quad(), which hardware.cuh calls 4 * g + t.
KVX_INLINE int quad_index() { return lane_index() / 4; }
KVX_INLINE int lane_in_quad() { return lane_index() % 4; }
// For kernels in which each warp has a job of its own.
KVX_INLINE int64_t warp_of_grid() { return int64_t{blockIdx.x} * kWarps + warp_index(); }

// Combines the lanes that differ in the bits from `First` to below `End`, and gives all the result.
template <int First = 1, int End = kWarp, class T, class Combine>
KVX_INLINE T fold_lanes(T x, Combine combine) {
  KVX_UNROLL
  for (int apart = First; apart < End; apart *= 2) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, apart));
  }
  return x;
}

template <int First = 1, int End = kWarp, class T>
KVX_INLINE T sum_of_lanes(T x) {
  return fold_lanes<First, End>(x, [](T a, T b) { return a + b; });
}

// The greatest of the first `End` lanes' values that is not NaN.
template <int End = kWarp>
KVX_INLINE float max_of_lanes(float x) {
  return fold_lanes<1, End>(x, [](float a, float b) { return fmaxf(a, b); });
}

// What formats/warp.h needs of a warp whose row is in shared memory.
struct Warp {
  static constexpr int kChunkStride = kWarp;

  template <class T>
  KVX_INLINE static T shuffle(T x, int lane) {
    return __shfl_sync(kAllLanes, x, lane);
  }
  KVX_INLINE static float shuffle_xor(float x, int mask) {
    return __shfl_xor_sync(kAllLanes, x, mask);
  }
  KVX_INLINE static float fold_max(float x) { return max_of_lanes(x); }
  KVX_INLINE static uint32_t fold_max(uint32_t x) { return __reduce_max_sync(kAllLanes, x); }
  KVX_INLINE static int32_t fold_sum(int32_t x) { return sum_of_lanes(x); }
  KVX_INLINE static bool any(bool condition) { return __any_sync(kAllLanes, condition); }
  KVX_INLINE static float square_root(float x) { return sqrtf(x); }
};

// The same for a row whose size is a constant, and which is in registers.
struct WarpOfRegisters : Warp {
  static constexpr int kChunkStride = 1;
};

}  // namespace kvx::cuda
