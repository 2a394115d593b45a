// The part of Metal's library that kvx's shaders use, for Clang on the CPU. Address spaces are
// Clang's, so a missing or wrong one fails to compile. Overloads are as many as Metal's, so that a
// call that is ambiguous there is ambiguous here.
#pragma once
#pragma clang system_header

#include "link.h"

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
typedef signed char int8_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef int int32_t;
typedef uint uint32_t;
typedef long int64_t;
typedef _Float16 half;

namespace emulator {

extern Runtime* runtime;

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <typename T, int N, typename U>
Vector<T, N> make(Vector<U, N> other) {
  return __builtin_convertvector(other, Vector<T, N>);
}
template <typename T, int N, typename U, typename = decltype(T(U()))>
Vector<T, N> make(U all) {
  return T(all);
}
template <typename T, int N, typename U, typename... Rest>
Vector<T, N> make(U first, U second, Rest... rest) {
  static_assert(sizeof...(Rest) + 2 == N, "one value for each component");
  return {T(first), T(second), T(rest)...};
}

// Offers a value, waits for the other lanes, and returns what all have offered.
template <typename T>
auto exchange(T value, int line) -> unsigned char (*)[16] {
  Thread& self = *runtime->current;
  const auto offers = self.offers[self.exchanges++ % 2];
  __builtin_memcpy(offers[self.lane], &value, sizeof(T));
  runtime->wait(false, line);
  return offers;
}

template <typename T>
T offer_of(unsigned char (*offers)[16], unsigned lane) {
  T value;
  __builtin_memcpy(&value, offers[lane], sizeof(T));
  return value;
}

// The first lane to go on does the work for all, and leaves its count of exchanges as a mark.
template <typename T, typename Combine>
T reduce(T value, int line, Combine combine) {
  const auto offers = exchange(value, line);
  const unsigned mark = runtime->current->exchanges;
  if (offer_of<unsigned>(offers, kMarkRow) != mark) {
    T result = offer_of<T>(offers, 0);
    for (unsigned lane = 1; lane < 32; ++lane) result = combine(result, offer_of<T>(offers, lane));
    __builtin_memcpy(offers[kResultRow], &result, sizeof(T));
    __builtin_memcpy(offers[kMarkRow], &mark, sizeof mark);
  }
  return offer_of<T>(offers, kResultRow);
}

}  // namespace emulator

typedef emulator::Vector<float, 2> float2;
typedef emulator::Vector<float, 4> float4;
typedef emulator::Vector<half, 4> half4;
typedef emulator::Vector<char, 4> char4;
typedef emulator::Vector<uchar, 4> uchar4;
typedef emulator::Vector<short, 4> short4;
typedef emulator::Vector<ushort, 4> ushort4;
typedef emulator::Vector<uint, 3> uint3;
typedef emulator::Vector<uint, 4> uint4;
typedef emulator::Vector<ulong, 2> ulong2;
typedef float4 packed_float4 __attribute__((aligned(4)));
typedef half4 packed_half4 __attribute__((aligned(2)));
typedef ushort4 packed_ushort4 __attribute__((aligned(2)));
typedef char4 packed_char4 __attribute__((aligned(1)));
typedef uchar4 packed_uchar4 __attribute__((aligned(1)));
#define float4(...) emulator::make<float, 4>(__VA_ARGS__)
#define half4(...) emulator::make<half, 4>(__VA_ARGS__)
#define short4(...) emulator::make<short, 4>(__VA_ARGS__)
#define uint4(...) emulator::make<uint, 4>(__VA_ARGS__)
#define ulong2(...) emulator::make<ulong, 2>(__VA_ARGS__)

#define __METAL_VERSION__ 300
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread
#define kernel static
#define FLT_MAX __FLT_MAX__
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

template <typename To, typename From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

namespace metal {

#define EMULATED_INTEGER(T)                        \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a < b ? b : a; }
EMULATED_INTEGER(short)
EMULATED_INTEGER(int)
EMULATED_INTEGER(uint)
EMULATED_INTEGER(long)
EMULATED_INTEGER(ulong)

#define EMULATED_FLOAT(T)                                           \
  inline T fabs(T x) { return __builtin_fabsf(x); }                 \
  inline T rint(T x) { return __builtin_rintf(x); }                 \
  inline T fmin(T a, T b) { return __builtin_fminf(a, b); }         \
  inline T fmax(T a, T b) { return __builtin_fmaxf(a, b); }         \
  inline T copysign(T a, T b) { return __builtin_copysignf(a, b); } \
  inline bool isnan(T x) { return x != x; }                         \
  inline bool isfinite(T x) { return __builtin_isfinite(float(x)); }
EMULATED_FLOAT(half)
EMULATED_FLOAT(float)

inline float4 fma(float4 a, float4 b, float4 c) { return __builtin_elementwise_fma(a, b, c); }
inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

namespace fast {
// As coarse as the hardware's: the product is rounded.
inline float exp(float x) { return __builtin_exp2f(x * 1.44269504f); }
}  // namespace fast

namespace precise {
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
}  // namespace precise

// A barrier with no flag would order no memory.
enum class mem_flags { mem_threadgroup, mem_device };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  emulator::runtime->wait(true, line);
}
inline void simdgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  emulator::runtime->wait(false, line);
}

template <typename T>
T simd_shuffle(T value, ushort lane, int line = __builtin_LINE()) {
  static_assert(!__is_same(T, long) && !__is_same(T, ulong) && !__is_same(T, bool), "not in Metal");
  if (lane >= 32) __builtin_trap();
  return emulator::offer_of<T>(emulator::exchange(value, line), lane);
}
template <typename T>
T simd_shuffle_xor(T value, ushort mask, int line = __builtin_LINE()) {
  return simd_shuffle(value, emulator::runtime->current->lane ^ mask, line);
}
template <typename T>
T simd_sum(T value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](T a, T b) { return a + b; });
}
template <typename T>
T simd_max(T value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](T a, T b) { return a < b ? b : a; });
}
template <typename T>
T simd_min(T value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](T a, T b) { return a < b ? a : b; });
}
inline bool simd_any(bool value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](bool a, bool b) { return a || b; });
}

struct simdgroup_float8x8 {
  emulator::Matrix opaque;
};

struct simdgroup_half8x8 {
  emulator::Matrix opaque;
};

template <typename T, int Size>
simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
  static_assert(__is_same(T, float) && Size == 8, "not emulated");
  simdgroup_float8x8 matrix;
  emulator::runtime->load(matrix.opaque, &value, 0, 0);
  return matrix;
}

#define EMULATED_MATRIX_MEMORY(space)                                                            \
  inline void simdgroup_load(simdgroup_float8x8& matrix, space const float* from, ulong stride,  \
                             ulong2 origin = 0, bool transpose = false) {                        \
    emulator::runtime->load(matrix.opaque,                                                       \
                            (const float*)(ulong)(from + origin.y * stride + origin.x),          \
                            transpose ? 1 : stride, transpose ? stride : 1);                     \
  }                                                                                              \
  inline void simdgroup_store(const simdgroup_float8x8& matrix, space float* to, ulong stride) { \
    emulator::runtime->store(matrix.opaque, (float*)(ulong)to, stride);                          \
  }
EMULATED_MATRIX_MEMORY(device)
EMULATED_MATRIX_MEMORY(threadgroup)

inline void simdgroup_load(simdgroup_half8x8& matrix, threadgroup const half* from, ulong stride,
                           ulong2 origin = 0, bool transpose = false) {
  emulator::runtime->load_halves(matrix.opaque,
                                 (const half*)(ulong)(from + origin.y * stride + origin.x),
                                 transpose ? 1 : stride, transpose ? stride : 1);
}

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, const simdgroup_half8x8& a,
                                          const simdgroup_half8x8& b, const simdgroup_float8x8& c) {
  emulator::runtime->multiply(result.opaque, a.opaque, b.opaque, &c.opaque);
}

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, const simdgroup_float8x8& a,
                                          const simdgroup_float8x8& b,
                                          const simdgroup_float8x8& c) {
  emulator::runtime->multiply(result.opaque, a.opaque, b.opaque, &c.opaque);
}

inline void simdgroup_multiply(simdgroup_float8x8& result, const simdgroup_float8x8& a,
                               const simdgroup_float8x8& b) {
  emulator::runtime->multiply(result.opaque, a.opaque, b.opaque, nullptr);
}

// Names that Metal's library takes. A shader that declares one finds its use ambiguous, as there.
enum taken_names {
  abs,
  align,
  all,
  any,
  array,
  atomic,
  ceil,
  clamp,
  conditional,
  cross,
  decay,
  distance,
  extent,
  filter,
  floor,
  fract,
  length,
  matrix,
  mix,
  normalize,
  pow,
  rank,
  rotate,
  round,
  sampler,
  select,
  sign,
  step,
  trunc,
  vec
};

}  // namespace metal

#pragma GCC poison double
