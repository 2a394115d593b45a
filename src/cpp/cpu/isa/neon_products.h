// The integer products of Arm's CPUs. kernels/integer/products.h says what such a struct is.
//
// The assembly is volatile to keep its order. GCC would else finish each sum before it starts the
// next, which spills registers and stalls a core that runs in order.
#pragma once

namespace kvx::neon {

// For a CPU with no dot product. These are no faster than floats.
struct WideningProducts : WordProducts<WideningProducts> {
  static constexpr int kGreatestFactor = INT8_MAX;
  static constexpr bool kHasUnsignedFactors = false;
  static constexpr bool kFlipsCodes = false;
  static constexpr bool kPadsRows = true;

  KVX_INLINE static Ints dot(Ints sums, Ints codes, Ints factors) {
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)factors));
    const int16x8_t high = vmull_high_s8((int8x16_t)codes, (int8x16_t)factors);
    return vpadalq_s16(sums, vpaddq_s16(low, high));
  }
};

// Both operands of these instructions are signed, or neither is.
template <class Products, bool kIsUnsigned>
struct LikeSignedProducts : WordProducts<Products> {
  static constexpr int kGreatestFactor = kIsUnsigned ? UINT8_MAX : INT8_MAX;
  static constexpr bool kHasUnsignedFactors = kIsUnsigned;
  static constexpr bool kFlipsCodes = kIsUnsigned;
};

// One load has a row's factors for four steps, and each dot product names its lane.
template <bool kIsUnsigned>
struct DotProducts : LikeSignedProducts<DotProducts<kIsUnsigned>, kIsUnsigned> {
  template <int kStep, int kRows, int kVectors>
  KVX_INLINE static void add(Ints (&sums)[kRows][kVectors], const Ints (&codes)[1][kVectors],
                             const int32_t* factors) {
    KVX_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Ints four_steps = load<Ints>(factors + row * kSteps + kStep / 4 * 4);
      KVX_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = dot<kStep % 4>(sums[row][v], codes[0][v], four_steps);
    }
  }

  template <int kLane>
  KVX_INLINE static Ints dot(Ints sums, Ints codes, Ints factors) {
    if constexpr (kIsUnsigned) {
      asm volatile(KVX_ALLOW_NEWER "udot %0.4s, %1.16b, %2.4b[%c3]"
                   : "+w"(sums)
                   : "w"(codes), "w"(factors), "i"(kLane));
    } else {
      asm volatile(KVX_ALLOW_NEWER "sdot %0.4s, %1.16b, %2.4b[%c3]"
                   : "+w"(sums)
                   : "w"(codes), "w"(factors), "i"(kLane));
    }
    return sums;
  }
};

// i8mm multiplies two rows with two columns, over two steps. Until arrange_totals, sums[row +
// half][v] holds the rows `row` and `row + 1` in that half of the vector's columns.
template <bool kIsUnsigned>
struct MatrixProducts : LikeSignedProducts<MatrixProducts<kIsUnsigned>, kIsUnsigned> {
  static constexpr int kStepsAtOnce = 2;
  static constexpr bool kPadsRows = true;

  template <int kVectors>
  KVX_INLINE static void arrange_codes(Ints (&steps)[2][kVectors]) {
    KVX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints first_half = vzip1q_s32(steps[0][v], steps[1][v]);
      steps[1][v] = vzip2q_s32(steps[0][v], steps[1][v]);
      steps[0][v] = first_half;
    }
  }

  template <int kStep, int kRows, int kVectors>
  KVX_INLINE static void add(Ints (&sums)[kRows][kVectors], const Ints (&halves)[2][kVectors],
                             const int32_t* factors) {
    KVX_UNROLL
    for (int row = 0; row < kRows; row += 2) {
      const Ints upper = load<Ints>(factors + row * kSteps + kStep / 4 * 4);
      const Ints lower = load<Ints>(factors + (row + 1) * kSteps + kStep / 4 * 4);
      const Ints both = zip<int64_t, kStep % 4 / 2>(upper, lower);
      KVX_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        Ints& sum = sums[row + i % 2][i / 2];
        sum = multiply(sum, both, halves[i % 2][i / 2]);
      }
    }
  }

  template <int kRows, int kVectors>
  KVX_INLINE static void arrange_totals(Ints (&totals)[kRows][kVectors]) {
    KVX_UNROLL
    for (int i = 0; i < kRows / 2 * kVectors; ++i) {
      Ints& upper = totals[i / kVectors * 2][i % kVectors];
      Ints& lower = totals[i / kVectors * 2 + 1][i % kVectors];
      const Ints upper_row = zip<int64_t, 0>(upper, lower);
      lower = zip<int64_t, 1>(upper, lower);
      upper = upper_row;
    }
  }

  KVX_INLINE static Ints multiply(Ints sums, Ints rows, Ints columns) {
    if constexpr (kIsUnsigned) {
      asm volatile(KVX_ALLOW_NEWER "ummla %0.4s, %1.16b, %2.16b"
                   : "+w"(sums)
                   : "w"(rows), "w"(columns));
    } else {
      asm volatile(KVX_ALLOW_NEWER "smmla %0.4s, %1.16b, %2.16b"
                   : "+w"(sums)
                   : "w"(rows), "w"(columns));
    }
    return sums;
  }
};

template <template <bool> class Products>
inline constexpr const IntegerLoops& kLoopsOf =
    kIntegerLoops<Products<false>, Products<false>, Products<true>>;

}  // namespace kvx::neon
