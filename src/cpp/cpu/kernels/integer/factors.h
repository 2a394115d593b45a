// Rounds queries and weights to the integers that meet the codes.
//
// A factor is the nearest multiple of its *unit*. Where that is too coarse, what is left over is
// rounded again to a finer unit, and goes through the same products in a second pass.
#pragma once

#include "cpu/kernels/integer/products.h"

namespace kvx::KVX_ISA {

// All that rounding needs to know of some products. Those that agree on it share their code.
template <int kGreatest, bool kIsUnsigned, bool kScales, bool kLimits>
struct Rounding {
  static constexpr int kGreatestFactor = kGreatest;
  static constexpr bool kHasUnsignedFactors = kIsUnsigned;
  static constexpr bool kScalesPairs = kScales;
  static constexpr bool kLimitsPairs = kLimits;
};

template <class Products>
using RoundingOf = Rounding<Products::kGreatestFactor, Products::kHasUnsignedFactors,
                            Products::kScalesPairs, Products::kLimitsPairs>;

#if KVX_LANES == 4
// Joins numbers that fit in bytes. AVX2 has its own, and AVX-512 needs none.
template <bool kIsUnsigned>
KVX_INLINE Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const Shorts first = __builtin_shufflevector((Shorts)a, (Shorts)b, 0, 2, 4, 6, 8, 10, 12, 14);
  const Shorts second = __builtin_shufflevector((Shorts)c, (Shorts)d, 0, 2, 4, 6, 8, 10, 12, 14);
  return (Ints)__builtin_shufflevector((Octets)first, (Octets)second, 0, 2, 4, 6, 8, 10, 12, 14, 16,
                                       18, 20, 22, 24, 26, 28, 30);
}
#endif

// Stores 32 factors as bytes, where word_of_step finds them.
template <class Products>
KVX_INLINE void pack(const Ints (&x)[kSlabVectors], int32_t* to) {
#if KVX_LANES == 16
  store(to, to_bytes(x[0]));
  store(to + kSteps / 2, to_bytes(x[1]));
#else
  KVX_UNROLL
  for (int v = 0; v < kSlabVectors; v += 4, to += kLanes) {
    store(to, pack_bytes<Products::kHasUnsignedFactors>(x[v], x[v + 1], x[v + 2], x[v + 3]));
  }
#endif
}

// The fine unit is the coarse one over this. What a signed factor leaves over is within half a
// unit.
inline constexpr float kSignedFineSteps = 2 * INT8_MAX;
template <class Products>
inline constexpr float kFineSteps =
    Products::kHasUnsignedFactors ? Products::kGreatestFactor / (Products::kLimitsPairs ? 2 : 1)
                                  : kSignedFineSteps;

// Rounds 32 numbers, which are in units, and returns their sums lane by lane. With kLeavesRest, it
// replaces them with what is left over, in fine units.
template <class Products, bool kLeavesRest>
KVX_INLINE Ints round_factors(Floats (&x)[kSlabVectors], int32_t* to) {
  Ints factors[kSlabVectors];
  Bits sums{};  // The factors of a NaN are anything, and may wrap around.
  KVX_UNROLL
  for (int v = 0; v < kSlabVectors; ++v) {
    factors[v] = kLeavesRest && Products::kHasUnsignedFactors ? truncate(x[v]) : nearest(x[v]);
    sums += (Bits)factors[v];
    if constexpr (kLeavesRest) x[v] = (x[v] - to_floats(factors[v])) * kFineSteps<Products>;
  }
  pack<Products>(factors, to);
  return (Ints)sums;
}

// Where pairs of factors have scales, a query's magnitudes add up to this many units. The sum of
// its products with codes of up to 255 then fits in 32 bits, and no scale passes 16 bits.
inline constexpr float kUnitsOfScaledPairs = 4e6;

// The same for factors whose pairs have scales, which it writes to `scales_at`. It returns their
// sums in units, and always leaves the rest.
KVX_INLINE Floats round_pairs(Floats (&x)[kSlabVectors], Ints (&factors)[kSlabVectors],
                              int32_t* scales_at) {
  // Once they are rounded, a pair's magnitudes add up to at most 128.
  constexpr float kGreatestPair = 126.5f;
  Floats sums{};
  int16_t scales[kSlab / 2];
  for (int v = 0; v < kSlabVectors; ++v) {
    const Floats size = magnitude(x[v]);
    const Floats other = shuffle<Blend<0, 1>>(size, size);
    const Floats least =
        to_floats(truncate(confine((size + other) / kGreatestPair, 0, INT16_MAX - 1)) + 1);
    // A scale that divides the greater of the two spares a query's outlier channel its rounding.
    const Floats greater = max(size, other);
    const Floats steps = to_floats(truncate(confine(greater / least, 1, INT8_MAX)));
    const Ints scale = nearest(max(confine(greater / steps, 0, INT16_MAX), least));
    factors[v] = nearest(x[v] / to_floats(scale));
    const Floats rounded = to_floats(factors[v]) * to_floats(scale);
    sums += rounded;
    x[v] = (x[v] - rounded) * kSignedFineSteps;
    for (int i = 0; i < kLanes; i += 2)
      scales[(v * kLanes + i) / 2] = static_cast<int16_t>(scale[i]);
  }
  std::memcpy(scales_at, scales, sizeof scales);
  return sums;
}

// Rounds one slab of a query, which is in units. Without `fine`, it takes one pass. It adds each
// pass's total to `sums`.
template <class Products>
void round_query_slab(const float* query, int32_t* coarse, int32_t* fine, float (&sums)[2]) {
  Floats x[kSlabVectors];
  for (int v = 0; v < kSlabVectors; ++v) x[v] = load(query + v * kLanes);
  for (int pass = 0; pass < (fine ? 2 : 1); ++pass) {
    int32_t* const to = pass == 0 ? coarse : fine;
    if constexpr (Products::kScalesPairs) {
      Ints factors[kSlabVectors];
      sums[pass] += fold_sum(round_pairs(x, factors, to + kSteps))[0];
      pack<Products>(factors, to);
    } else {
      sums[pass] += fold_sum(to_floats(round_factors<Products, true>(x, to)))[0];
    }
  }
}

// The greatest magnitude of each row's numbers or, with kOfPairs, of the sums of two neighbours.
template <int kRows, bool kOfPairs, class Number>
KVX_INLINE Floats sizes_of_rows(const Number& number) {
  // With this floor, no reciprocal overflows.
  constexpr float kLeastSize = 1e-33f;
  Floats sizes[kIntegerRows];
  KVX_UNROLL
  for (int row = 0; row < kIntegerRows; ++row) {
    sizes[row] = splat(kLeastSize);
    if (row >= kRows) continue;
    KVX_UNROLL
    for (int v = 0; v < kSlabVectors; ++v) {
      const Floats x = number(row, v);
      sizes[row] = max(kOfPairs ? x + shuffle<Blend<0, 1>>(x, x) : magnitude(x), sizes[row]);
    }
  }
  return max_of_four(sizes);
}

// Rounds weights[row][token] times scales[token], in a coarse pass and, for the rows that have a
// bit in `refined`, a fine one. `offsets[row]` loses the products with `zero`, a code's excess.
template <class Products, int kRows>
void round_weights(const float* weights, const float* scales, unsigned refined, float zero,
                   Floats* offsets, RoundedWeights& coarse_pass, RoundedWeights& fine_pass) {
  const auto scaled = [&](int row, int v) __attribute__((always_inline)) {
    return load(weights + row * kSlab + v * kLanes) * load(scales + v * kLanes);
  };
  const Floats sizes = sizes_of_rows<kRows, Products::kLimitsPairs>(scaled);
  const Floats units = sizes * (1.0f / Products::kGreatestFactor);
  alignas(64) float reciprocals[kLanes];
  store(reciprocals, float{Products::kGreatestFactor} / sizes);
  std::memcpy(coarse_pass.units, &units, sizeof coarse_pass.units);

  KVX_UNROLL
  for (int row = 0; row < kRows; ++row) {
    Floats x[kSlabVectors];
    KVX_UNROLL
    for (int v = 0; v < kSlabVectors; ++v) x[v] = scaled(row, v) * reciprocals[row];
    int32_t* const coarse = coarse_pass.factors + row * kSteps;
    Floats sums;
    if ((refined >> row & 1) == 0) [[likely]] {
      sums = to_floats(round_factors<Products, false>(x, coarse));
      fine_pass.units[row] = 0;
    } else {
      int32_t* const fine = fine_pass.factors + row * kSteps;
      sums = to_floats(round_factors<Products, true>(x, coarse));
      sums += to_floats(round_factors<Products, false>(x, fine)) * (1 / kFineSteps<Products>);
      fine_pass.units[row] = coarse_pass.units[row] * (1 / kFineSteps<Products>);
    }
    if (zero != 0) {
      offsets[row] = mul_add(sums, splat(coarse_pass.units[row]) * -zero, offsets[row]);
    }
  }
}

}  // namespace kvx::KVX_ISA
