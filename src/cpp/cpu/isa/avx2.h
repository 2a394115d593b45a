// The AVX2 functions are in a header so that the tests can also build them with a software VNNI.
#pragma once

#define KVX_LANES 8
#define KVX_LOADS_BFLOAT16
#define KVX_VECTOR_REGISTER "+x"
#include "cpu/isa/types.h"

// portable.cpp says what each of these means.
namespace kvx::KVX_ISA {

inline constexpr int kAccumulators = 8;
inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelDepth = 6;
inline constexpr bool kIntegerDots = true;
inline constexpr bool kIntegerPanels = true;

KVX_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
KVX_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
KVX_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }

KVX_INLINE Ints load_int8(const std::byte* at) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)));
}
KVX_INLINE Shorts load_int8_as_shorts(const std::byte* at) {
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
}
KVX_INLINE Ints load_uint8(const std::byte* at) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)));
}
KVX_INLINE Shorts load_nibbles(const std::byte* at, int part) {
  const auto pairs =
      (Shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
  return part == 0 ? pairs & 15 : pairs >> 4;
}
Floats look_up(Floats table, Ints indices);
KVX_INLINE Bits widen(Halves values) { return (Bits)_mm256_cvtepu16_epi32((__m128i)values); }
// The load puts the values in both halves, and so one shuffle does what widening and a shift would.
KVX_INLINE Floats load_bfloat16(const std::byte* at) {
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(at));
  const __m256i places = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908,
                                           -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
  return (Floats)_mm256_shuffle_epi8(twice, places);
}
KVX_INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
KVX_INLINE Halves to_float16(Floats values) {
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
KVX_INLINE Ints dot_add(Shorts a, Shorts b, Ints sums) {
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

KVX_INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
template <bool kIsUnsigned>
KVX_INLINE Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i first = _mm256_packs_epi32((__m256i)a, (__m256i)b);
  const __m256i second = _mm256_packs_epi32((__m256i)c, (__m256i)d);
  return (Ints)(kIsUnsigned ? _mm256_packus_epi16(first, second)
                            : _mm256_packs_epi16(first, second));
}

KVX_INLINE Shorts byte_pair_products(Ints unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
KVX_INLINE __m256i load_two_pieces(const std::byte* first, const std::byte* second) {
  return _mm256_inserti128_si256(
      _mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(first))),
      _mm_loadu_si128(reinterpret_cast<const __m128i*>(second)), 1);
}

}  // namespace kvx::KVX_ISA
