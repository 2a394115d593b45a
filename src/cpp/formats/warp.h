// How both kinds of GPU encode and rotate a row, with one warp (in Metal, a SIMD group).
//
// A row lies in *chunks* of 32 values, padded with zeros. Lane l has value l of each chunk, and
// `chunks` points to its first. The back end supplies the struct `Warp`, with:
//
//   kChunkStride            how many floats apart a lane's values lie
//   shuffle(x, lane)        the `x` of another lane
//   shuffle_xor(x, mask)    the `x` of the lane whose number differs in the bits of `mask`
//   fold_max(x)             the greatest float or uint32_t of the lanes, without NaN
//   fold_sum(x)             the sum of the lanes' int32_t
//   any(condition)          whether the condition holds in some lane
//   square_root(x)          correctly rounded
//
// It also defines the functions of lanes.h that are not defined here: those that convert bits.
#pragma once

#include "formats/codec.h"
#include "formats/cohorts.h"

// Metal compiles a kernel for each row size, and keeps the chunks in registers if loops unroll.
#ifdef __METAL_VERSION__
#define KVX_UNROLL_FOR_SIZE _Pragma("clang loop unroll(full)")
#else
#define KVX_UNROLL_FOR_SIZE
#endif

namespace kvx {

KVX_INLINE float splat(float x) { return x; }
KVX_INLINE int32_t as_ints(float x) { return int32_t(as_bits(x)); }
KVX_INLINE float from_bits(int32_t x) { return as_float(uint32_t(x)); }
KVX_INLINE float to_floats(int32_t x) { return float(x); }
KVX_INLINE uint16_t to_halves(uint32_t x) { return uint16_t(x); }
KVX_INLINE uint8_t to_bytes(int32_t x) { return uint8_t(x); }
KVX_INLINE int32_t truncate(float x) { return int32_t(x); }
KVX_INLINE int32_t round_to_even(float x) { return int32_t(rint(x)); }
KVX_INLINE float half_as_float(uint16_t bits) { return from_float16(bits); }
KVX_INLINE float magnitude(float x) { return fabs(x); }
KVX_INLINE float greater_of(float a, float b) { return fmax(a, b); }

KVX_INLINE float saturate(float x, float limit) {
  return fabs(x) > limit && fabs(x) <= FLT_MAX ? copysign(limit, x) : x;
}
KVX_INLINE float confine(float x, float low, float high) {
  return x == x ? fmin(fmax(x, low), high) : 0.0f;
}

KVX_INLINE uint16_t load_uint16(KVX_GLOBAL const uint8_t* at) {
  return *reinterpret_cast<KVX_GLOBAL const uint16_t*>(at);
}
KVX_INLINE uint32_t load_uint32(KVX_GLOBAL const uint8_t* at) {
  return *reinterpret_cast<KVX_GLOBAL const uint32_t*>(at);
}

KVX_CONSTEXPR int chunks_of(int values) { return (values + kLanes - 1) / kLanes; }

// The `group` that a codec's encode takes. codec.h describes its members.
template <class Warp>
struct WarpGroup {
  KVX_THREAD const float* chunks;
  int count;
  int lane;
  KVX_GLOBAL uint8_t* bytes;

  KVX_INLINE float values(int first) const {
    if (first >= count) return 0.0f;
    const float x = chunks[first / kLanes * Warp::kChunkStride];
    return first % kLanes == 0 ? x : Warp::shuffle(x, (first + lane) % kLanes);
  }

  KVX_INLINE float lane_numbers() const { return float(lane); }

  // It compares bits, because as an integer NaN is greater than infinity.
  KVX_INLINE float greatest_magnitude() const {
    uint32_t greatest = 0u;
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < chunks_of(count); ++chunk) {
      const uint32_t bits = as_bits(chunks[chunk * Warp::kChunkStride]) & 0x7fffffffu;
      if (bits > greatest) greatest = bits;
    }
    return as_float(Warp::fold_max(greatest));
  }

  KVX_INLINE float fold_max(float x) const { return Warp::fold_max(x); }
  KVX_INLINE int32_t fold_sum(int32_t x) const { return Warp::fold_sum(x); }
  KVX_INLINE bool any(int32_t comparison) const { return Warp::any(comparison != 0); }

  KVX_INLINE int32_t evens(int32_t a, int32_t b) const { return lane_of_two(a, b, 2 * lane); }
  KVX_INLINE int32_t odds(int32_t a, int32_t b) const { return lane_of_two(a, b, 2 * lane + 1); }

  // Lane `wanted` of `a` followed by `b`.
  KVX_INLINE int32_t lane_of_two(int32_t a, int32_t b, int wanted) const {
    const int32_t from_a = Warp::shuffle(a, wanted % kLanes);
    const int32_t from_b = Warp::shuffle(b, wanted % kLanes);
    return wanted < kLanes ? from_a : from_b;
  }

  template <class Number>
  KVX_INLINE void store(int at, Number x, int lanes) const {
    if (lane < lanes) reinterpret_cast<KVX_GLOBAL Number*>(bytes + at)[lane] = x;
  }

  KVX_INLINE void scatter(Cohorts cohorts, int member, int first, uint8_t x) const {
    if (lane < 16) bytes[cohorts.code_at(member, first + lane)] = x;
  }
};

// Stores a row at `codes`, and changes its chunks. For a format with scales, `scale` points to the
// row's: it is written if `scales_each_token`, and otherwise read.
template <class Codec, class Warp>
KVX_INLINE void encode_chunks(KVX_THREAD float* chunks, int dim, int lane,
                              KVX_GLOBAL uint8_t* codes, KVX_GLOBAL float* scale,
                              bool scales_each_token) {
  const WarpGroup<Warp> whole_row = {chunks, dim, lane, codes};
  if (Codec::kScaling != Scaling::kNone) {
    float divisor = 1.0f;
    if (Codec::kScaling == Scaling::kPerToken && scales_each_token) {
      divisor = token_scale(whole_row.greatest_magnitude(), float(Codec::kGreatestCode));
      if (lane == 0) *scale = divisor;
    } else {
      divisor = *scale;
    }
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < chunks_of(dim); ++chunk) {
      chunks[chunk * Warp::kChunkStride] /= divisor;
    }
  }
  if (is_one_group(Codec::kRowShape, dim)) {
    Codec::encode(whole_row);
    return;
  }
  KVX_UNROLL_FOR_SIZE
  for (int chunk = 0; chunk < chunks_of(dim); ++chunk) {
    const int left = dim - chunk * kGroupValues;
    const bool is_short = Codec::kRowShape == RowShape::kAnySize && left < kGroupValues;
    const WarpGroup<Warp> group = {chunks + chunk * Warp::kChunkStride,
                                   is_short ? left : int(kGroupValues), lane,
                                   codes + chunk * Codec::kGroupBytes};
    Codec::encode(group);
  }
}

// The Walsh-Hadamard transform, with the same steps and so the same result as
// cpu/kernels/rotation.h, which describes it.
template <class Warp>
KVX_INLINE void rotate_chunks(KVX_THREAD float* chunks, int dim, int lane) {
  const int size = dim & -dim;
  const float norm = 1.0f / Warp::square_root(float(size));
  KVX_UNROLL_FOR_SIZE
  for (int chunk = 0; chunk < chunks_of(dim); ++chunk) {
    float x = saturate(chunks[chunk * Warp::kChunkStride], FLT_MAX / 2 * norm) * norm;
    KVX_UNROLL_FOR_SIZE
    for (int apart = 1; apart < size && apart < kLanes; apart *= 2) {
      const float other = Warp::shuffle_xor(x, apart);
      x = (lane & apart) != 0 ? other - x : x + other;
    }
    chunks[chunk * Warp::kChunkStride] = x;
  }
  KVX_UNROLL_FOR_SIZE
  for (int apart = 1; apart < size / kLanes; apart *= 2) {
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < chunks_of(dim); ++chunk) {
      if ((chunk & apart) != 0) continue;
      const float a = chunks[chunk * Warp::kChunkStride];
      const float b = chunks[(chunk + apart) * Warp::kChunkStride];
      chunks[chunk * Warp::kChunkStride] = a + b;
      chunks[(chunk + apart) * Warp::kChunkStride] = a - b;
    }
  }
}

}  // namespace kvx
