// The integer products of AVX2 and of AVX-512, each with VNNI and without. It comes after the
// instruction set's functions, which here include:
//
//   byte_pair_products(u, s)  multiplies unsigned bytes with signed ones, and adds each two
//   load_two_pieces(a, b)     joins 16 bytes from each address
#pragma once

#include "cpu/kernels/all.h"

namespace kvx::KVX_ISA {

// Without VNNI, two products of bytes meet in a short, and must fit there. In these three,
// in_register keeps the compiler from making all products before it adds any.

// The 16 products of a slab that meet in one short add up to at most 16 * 15 * 127.
struct NibbleProducts : WordProducts<NibbleProducts> {
  static constexpr int kGreatestFactor = INT8_MAX;
  static constexpr bool kHasUnsignedFactors = false;
  static constexpr bool kFlipsCodes = false;
  using Sums = Shorts;

  KVX_INLINE static Shorts dot(Shorts sums, Ints codes, Ints factors) {
    return in_register(sums + byte_pair_products(codes, factors));
  }
  KVX_INLINE static Ints widen(Shorts sums) { return dot_add(sums, Shorts{} + 1, Ints{}); }
};

// Factors of under 7 bits would be too coarse for a query. But the instruction that widens the
// shorts also multiplies them, which gives each two factors a scale of their own at no cost.
struct ByteKeyProducts : WordProducts<ByteKeyProducts> {
  static constexpr int kGreatestFactor = INT8_MAX;
  static constexpr bool kHasUnsignedFactors = false;
  static constexpr bool kFlipsCodes = true;
  static constexpr bool kScalesPairs = true;

  KVX_INLINE static Ints dot(Ints sums, Ints codes, Ints factors, Ints scales) {
    return in_register(dot_add(byte_pair_products(codes, factors), (Shorts)scales, sums));
  }
};

struct ByteValueProducts : WordProducts<ByteValueProducts> {
  // Rounding may add 1 to it.
  static constexpr int kGreatestFactor = 254;
  static constexpr bool kLimitsPairs = true;
  static constexpr bool kHasUnsignedFactors = true;
  static constexpr bool kFlipsCodes = false;

  KVX_INLINE static Ints dot(Ints sums, Ints codes, Ints factors) {
    return in_register(dot_add(byte_pair_products(factors, codes), Shorts{} + 1, sums));
  }
};

// Vnni::add(sums, u, s) adds four products of unsigned bytes with signed ones to each lane.
template <class Vnni, bool kIsUnsigned>
struct VnniProducts : WordProducts<VnniProducts<Vnni, kIsUnsigned>> {
  static constexpr bool kHasUnsignedFactors = kIsUnsigned;
  static constexpr int kGreatestFactor = kHasUnsignedFactors ? UINT8_MAX : INT8_MAX;
  static constexpr bool kFlipsCodes = !kHasUnsignedFactors;

  KVX_INLINE static Ints dot(Ints sums, Ints codes, Ints factors) {
    return kHasUnsignedFactors ? Vnni::add(sums, factors, codes) : Vnni::add(sums, codes, factors);
  }
};

inline constexpr Variant kPlainVariant{
    kIntegerLoops<NibbleProducts, ByteKeyProducts, ByteValueProducts>, tile_codec<false>};

template <class Vnni>
inline constexpr Variant kVnniVariant{
    kIntegerLoops<VnniProducts<Vnni, false>, VnniProducts<Vnni, false>, VnniProducts<Vnni, true>>,
    tile_codec<false>};

}  // namespace kvx::KVX_ISA
