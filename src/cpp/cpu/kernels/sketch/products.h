// The inner loop that multiplies a sketch's codes with rounded queries, by the same products as
// 4-bit keys take. integer/products.h explains its words.
#pragma once

#include "cpu/kernels/integer/staging.h"

namespace kvx::KVX_ISA {

static_assert(cpu::kSketchRows == kIntegerRows);

// A strip's bytes hold the codes of two tokens, which are 8 apart. Those of the second are not
// shifted down, which saves a step, and so its products are 4 times as large.
inline constexpr int kHalfStrip = kStripTokens / 2;

// Says in which lanes of a strip's vector those second tokens are.
KVX_INLINE Ints is_second_token(int vector) {
  return VectorGroup::lane_numbers() >= float(kHalfStrip - vector * kLanes);
}

// The length to which a row of factors is scaled. The products of every other pair of channels then
// add up within 16 bits, even if rounding makes all factors larger.
inline float length_of_factors(int channels) {
  const float root = std::sqrt(channels / 2.0f);
  return std::min<float>(INT8_MAX, INT16_MAX / (12 * root) - root / 2);
}

// A bundle's queries, times one sketch's steps.
struct SketchQueries {
  int32_t* factors;  // [slab][row][word]
  alignas(64) float units[kLanes];
  alignas(64) float biases[kLanes];
};

template <class Products, int kRows>
struct StripProducts {
  static constexpr int kVectors = kStripTokens / kLanes;
  static constexpr int kAtOnce = Products::kStepsAtOnce;
  using Sums = typename Products::Sums[kRows][kVectors];

  template <int... kTurn>
  KVX_INLINE static void add_slab(Sums& sums, const std::byte* slab, const int32_t* factors,
                                  std::integer_sequence<int, kTurn...>) {
    (add_two_steps<2 * kTurn>(sums, slab + kTurn * kHalfStrip * sizeof(int32_t), factors), ...);
  }

  KVX_INLINE static Ints load_words(const std::byte* words, [[maybe_unused]] int vector) {
#if KVX_LANES == 16
    const auto half = load<Words>(words);
    return __builtin_shufflevector(half, half, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7);
#else
    return load<Ints>(words + vector * kLanes % kHalfStrip * sizeof(int32_t));
#endif
  }

  template <int kStep>
  KVX_INLINE static void add_two_steps(Sums& sums, const std::byte* words, const int32_t* factors) {
    Ints steps[2][kVectors];
    KVX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      steps[0][v] = load_words(words, v);
      steps[1][v] = (Ints)((Bits)steps[0][v] >> 4);
    }
    if constexpr (kAtOnce == 2) {
      Products::arrange_codes(steps);
      add_step<kStep>(sums, steps, factors);
    } else {
      add_step<kStep>(sums, steps, factors);
      add_step<kStep + 1>(sums, steps + 1, factors);
    }
  }

  template <int kStep>
  KVX_INLINE static void add_step(Sums& sums, const Ints (*steps)[kVectors],
                                  const int32_t* factors) {
    Ints codes[kAtOnce][kVectors];
    KVX_UNROLL
    for (int i = 0; i < kAtOnce * kVectors; ++i) {
      const int v = i % kVectors;
      codes[i / kVectors][v] =
          steps[i / kVectors][v] & (is_second_token(v) ? Ints{} + 0x0c0c0c0c : Ints{} + 0x03030303);
    }
    Products::template add<kStep>(sums, codes, factors);
  }
};

// Writes product * unit + bias to scores[row][token], and meanwhile fetches the codes of `next`.
template <class Products, int kRows>
void multiply_sketch(const std::byte* codes, const std::byte* next, int strips, int slabs,
                     const SketchQueries& queries, float* __restrict scores) {
  using Strip = StripProducts<Products, kRows>;
  for (int strip = 0; strip < strips; ++strip, scores += kStripTokens) {
    typename Strip::Sums sums = {};
    const int32_t* factors = queries.factors;
    for (int slab = 0; slab < slabs; ++slab) {
      keep_rolled(slab);
      prefetch(next, SketchLayout::kSlabBytes);
      Strip::add_slab(sums, codes, factors, std::make_integer_sequence<int, kSteps / 2>{});
      codes += SketchLayout::kSlabBytes;
      next += SketchLayout::kSlabBytes;
      factors += kIntegerRows * kSteps;
    }
    Products::arrange_totals(sums);
    KVX_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KVX_UNROLL
      for (int v = 0; v < Strip::kVectors; ++v) {
        Ints total;
        if constexpr (std::is_same_v<typename Products::Sums, Ints>) {
          total = sums[row][v];
        } else {
          total = Products::widen(sums[row][v]);
        }
        const Floats unit =
            splat(queries.units[row]) * (is_second_token(v) ? splat(0.25f) : splat(1));
        store(scores + row * kSketchTokens + v * kLanes,
              mul_add(to_floats(total), unit, splat(queries.biases[row])));
      }
    }
  }
}

// The functions go by the number of rows, from 1.
struct SketchLoops {
  void (*multiply[kIntegerRows])(const std::byte* codes, const std::byte* next, int strips,
                                 int slabs, const SketchQueries& queries, float* scores);
};

template <class Products>
inline constexpr SketchLoops kSketchLoops{
    {multiply_sketch<Products, 1 + Products::kPadsRows>, multiply_sketch<Products, 2>,
     multiply_sketch<Products, 3 + Products::kPadsRows>, multiply_sketch<Products, 4>}};

}  // namespace kvx::KVX_ISA
