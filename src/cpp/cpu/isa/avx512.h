// The AVX-512 functions are in a header so that the tests can also build it over software
// intrinsics. portable.cpp says what each of these means.
#pragma once

#define KVX_LANES 16
#include "cpu/isa/types.h"

namespace kvx::KVX_ISA {

inline constexpr int kAccumulators = 16;
inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelDepth = 8;
inline constexpr bool kIntegerDots = true;
inline constexpr bool kIntegerPanels = false;

KVX_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
KVX_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
KVX_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }

KVX_INLINE Ints load_int8(const std::byte* at) {
  return (Ints)_mm512_cvtepi8_epi32((__m128i)load<Bytes>(at));
}
KVX_INLINE Shorts load_int8_as_shorts(const std::byte* at) {
  return (Shorts)_mm512_cvtepi8_epi16((__m256i)load<Halves>(at));
}
KVX_INLINE Ints load_uint8(const std::byte* at) {
  return (Ints)_mm512_cvtepu8_epi32((__m128i)load<Bytes>(at));
}
Shorts load_nibbles(const std::byte* at, int part);
KVX_INLINE Floats look_up(Floats table, Ints indices) {
  return _mm512_permutexvar_ps((__m512i)indices, table);
}
KVX_INLINE Bits widen(Halves values) { return (Bits)_mm512_cvtepu16_epi32((__m256i)values); }
KVX_INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
KVX_INLINE Halves to_float16(Floats values) {
  return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
KVX_INLINE Ints dot_add(Shorts a, Shorts b, Ints sums) {
  return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
KVX_INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
KVX_INLINE Shorts byte_pair_products(Ints unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
KVX_INLINE __m256i load_two_pieces(const std::byte* first, const std::byte* second) {
  return _mm256_set_m128i((__m128i)load<Bytes>(second), (__m128i)load<Bytes>(first));
}

}  // namespace kvx::KVX_ISA
