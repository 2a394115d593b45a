// The integer kernel's inner loops, which multiply codes with rounded *factors*: queries or
// weights.
//
// Codes come in *slabs* of 32 columns by 32 terms. For keys the columns are tokens and the terms
// are channels, and for values it is the other way round. A 32-bit word holds four terms of one
// column, and a *step* is one such word for each column. So nothing is summed across lanes.
//
// An instruction set describes each of its ways to multiply in a struct of *products*. It derives
// from WordProducts, and has:
//
//   kHasUnsignedFactors         whether `dot` takes the factors as unsigned bytes
//   kGreatestFactor             up to 127, or to 255 if they are
//   kFlipsCodes                 whether 8-bit codes must have 128 added, to make them unsigned
//   dot(sums, codes, factors)   adds the products of each lane's terms to it
#pragma once

#include "cpu/kernels/integer/prefetch.h"

namespace kvx::KVX_ISA {

inline constexpr int kSlab = kGroupValues;
inline constexpr int kSlabVectors = kSlab / kLanes;
// The rows that meet each code together.
inline constexpr int kIntegerRows = 4;

inline constexpr int kSteps = kSlab / 4;
// The room for a row's factors in a slab. The second half is only for products with kScalesPairs.
template <class Products>
inline constexpr int kFactorWords = Products::kScalesPairs ? 2 * kSteps : kSteps;

// How a slab lies in memory. A packed word has two *parts*, which come apart in the registers.
// Those of keys are the steps s and s + kSteps / 2, and those of values are the columns
// c and c + 16.
enum class Packing { kNone, kNibbles };

template <Packing kPacking>
inline constexpr int kSlabWords = kSteps * kSlab / (kPacking == Packing::kNone ? 1 : 2);

// `Vector` has 32-bit lanes.
template <Packing kPacking, class Vector>
KVX_INLINE Vector part_of(Vector words, int part) {
  using Octets [[gnu::vector_size(sizeof(Vector))]] = uint8_t;
  if constexpr (kPacking == Packing::kNibbles) {
    return (Vector)(part == 0 ? (Octets)words & 15 : (Octets)words >> 4);
  } else {
    return words;
  }
}

// Where the factors of a step lie in a row of them. AVX2 packs each half of a vector apart.
constexpr int word_of_step(int step) { return kLanes == 8 ? step % 2 * 4 + step / 2 : step; }

// The parts of products that most instruction sets have alike.
template <class Products>
struct WordProducts {
  // Sums that are not Ints need only hold one slab, and a function `widen` makes Ints of them.
  using Sums = Ints;
  // Whether each two factors have a 16-bit scale, which `dot` takes as a fourth argument.
  static constexpr bool kScalesPairs = false;
  // Whether kGreatestFactor is for the sum of each two unsigned factors.
  static constexpr bool kLimitsPairs = false;

  // Whether an odd number of rows takes the loops for one more, which halves their code.
  static constexpr bool kPadsRows = false;

  // These three are for an instruction that multiplies small matrices.
  static constexpr int kStepsAtOnce = 1;
  template <class Words>
  KVX_INLINE static void arrange_codes(Words&) {}
  template <class Totals>
  KVX_INLINE static void arrange_totals(Totals&) {}

  // Adds the products of some columns with each row's factors, which are [row][word].
  template <int kStep, class RowSums, int kRows, int kVectors>
  KVX_INLINE static void add(RowSums (&sums)[kRows][kVectors], const Ints (&codes)[1][kVectors],
                             const int32_t* factors) {
    KVX_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int32_t* const word = factors + row * kFactorWords<Products> + word_of_step(kStep);
      const Ints factor = load<int32_t>(word) - Ints{};
      KVX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (Products::kScalesPairs) {
          sums[row][v] =
              Products::dot(sums[row][v], codes[0][v], factor,
                            load<int32_t>(factors + row * 2 * kSteps + kSteps + kStep) - Ints{});
        } else {
          sums[row][v] = Products::dot(sums[row][v], codes[0][v], factor);
        }
      }
    }
  }
};

// One block of a product: some vectors of a slab's columns, with kRows rows of factors.
template <class Products, Packing kPacking, bool kOfValues, int kRows>
struct ProductBlock {
  static constexpr int kVectors = std::min(kSlabVectors, kAccumulators / (kRows > 2 ? 4 : 2));
  static constexpr int kCount = kSlabVectors / kVectors;  // in a slab
  // The lines that it prefetches. Staging and the softmax fetch the rest.
  static constexpr int kLines = (kPacking == Packing::kNone ? 12 : 8) / kCount;
  using Totals = Ints[kRows][kVectors];

  // The first column of a block's vector.
  static constexpr int column(int block, int v) {
    return v / kLoads * kSlab / 2 + (block * kLoads + v % kLoads) * kLanes;
  }

  KVX_INLINE static void add(Totals& totals, const int32_t* slab, int block,
                             const int32_t* factors) {
    constexpr auto kTurns = std::make_integer_sequence<int, kStoredSteps / kAtOnce>{};
    const int32_t* const words = slab + column(block, 0);
    if constexpr (std::is_same_v<typename Products::Sums, Ints>) {
      add_steps(totals, words, factors, kTurns);
    } else {
      typename Products::Sums sums[kRows][kVectors] = {};
      add_steps(sums, words, factors, kTurns);
      KVX_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        totals[i / kVectors][i % kVectors] += Products::widen(sums[i / kVectors][i % kVectors]);
      }
    }
  }

 private:
  static constexpr int kAtOnce = Products::kStepsAtOnce;
  static constexpr int kColumnParts = kPacking != Packing::kNone && kOfValues ? 2 : 1;
  static constexpr int kStepParts = kPacking != Packing::kNone && !kOfValues ? 2 : 1;
  static constexpr int kLoads = kVectors / kColumnParts;
  static constexpr int kStoredSteps = kSteps / kStepParts;

  template <class Sums, int... kTurn>
  KVX_INLINE static void add_steps(Sums& sums, const int32_t* words, const int32_t* factors,
                                   std::integer_sequence<int, kTurn...>) {
    (add_stored_step<kTurn * kAtOnce>(sums, words, factors), ...);
  }

  template <int kStep, class Sums>
  KVX_INLINE static void add_stored_step(Sums& sums, const int32_t* words, const int32_t* factors) {
    Ints stored[kAtOnce][kLoads];
    KVX_UNROLL
    for (int i = 0; i < kAtOnce * kLoads; ++i) {
      const int32_t* const step = words + (kStep + i / kLoads) * kSlab / kColumnParts;
      stored[i / kLoads][i % kLoads] = in_register(load<Ints>(step + i % kLoads * kLanes));
    }
    Products::arrange_codes(stored);
    add_part<kStep, 0>(sums, stored, factors);
    if constexpr (kStepParts == 2) add_part<kStep + kStoredSteps, 1>(sums, stored, factors);
  }

  template <int kStep, int kStepPart, class Sums>
  KVX_INLINE static void add_part(Sums& sums, const Ints (&stored)[kAtOnce][kLoads],
                                  const int32_t* factors) {
    Ints codes[kAtOnce][kVectors];
    KVX_UNROLL
    for (int i = 0; i < kAtOnce * kVectors; ++i) {
      const int v = i % kVectors;
      codes[i / kVectors][v] =
          part_of<kPacking>(stored[i / kVectors][v % kLoads], kStepPart + v / kLoads);
    }
    Products::template add<kStep>(sums, codes, factors);
  }
};

// Keeps the compiler from unrolling the loop over this counter, which would only crowd the CPU's
// cache of decoded instructions.
KVX_INLINE void keep_rolled(int& counter) { asm("" : "+r"(counter)); }

// Some slabs of a tile's keys or values. A *span* is the slabs of a row that have one scale.
struct Slabs {
  const int32_t* words;
  int count;
  int per_span;
};

// Turns slabs of nibbles into those that have a byte for each code.
template <bool kOfValues>
KVX_INLINE void unpack_slabs(Slabs slabs, int32_t* __restrict to) {
  constexpr int kWords = kSlabWords<Packing::kNibbles>;
  constexpr int kRun = kOfValues ? kSlab / 2 : kWords;  // of words whose parts stay together
  for (int first = 0; first < slabs.count * kWords; first += kRun, to += 2 * kRun) {
    for (int i = 0; i < kRun; i += kLanes) {
      const Ints words = load<Ints>(slabs.words + first + i);
      store(to + i, part_of<Packing::kNibbles>(words, 0));
      store(to + kRun + i, part_of<Packing::kNibbles>(words, 1));
    }
  }
}

// A centre has a signed byte for each channel. Beside unpacked codes, it has been made floats.
template <bool kIsWidened>
KVX_INLINE Floats load_centre(const std::byte* values, int channel) {
  if constexpr (kIsWidened) return load(values + channel * sizeof(float));
  return to_floats(load_int8(values + channel));
}

// A centre, and each row's multiple of it.
struct CentreTerm {
  const std::byte* values;
  float multiples[kLanes];
};

// One pass over the keys, for the rows of a bundle.
struct RoundedQueries {
  int32_t* factors;  // [slab][row][word]
  float* biases;     // [span][row]
  float units[kIntegerRows];
};

// Adds (product * unit + bias) * scales[span][token] for each span to scores[row][token]. With
// `start`, the scores start from start[token] * multiples[row] instead.
template <class Products, Packing kPacking, int kRows>
void multiply_keys(Slabs slabs, const RoundedQueries& queries, const float* scales,
                   const float* start, const float* multiples, float* __restrict scores,
                   TilePrefetch& prefetch) {
  using Block = ProductBlock<Products, kPacking, false, kRows>;
  const float* biases = queries.biases;
  for (int first = 0; first < slabs.count; first += slabs.per_span) {
    for (int block = 0; block < Block::kCount; ++block) {
      keep_rolled(block);
      typename Block::Totals totals = {};
      for (int slab = first; slab < first + slabs.per_span; ++slab) {
        prefetch.fetch<Block::kLines>();
        Block::add(totals, slabs.words + slab * kSlabWords<kPacking>, block,
                   queries.factors + slab * kIntegerRows * kFactorWords<Products>);
      }
      Products::arrange_totals(totals);
      const auto add_to = [&](const auto& earlier) __attribute__((always_inline)) {
        KVX_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats unit = splat(queries.units[row]);
          const Floats bias = splat(biases[row]);
          KVX_UNROLL
          for (int v = 0; v < Block::kVectors; ++v) {
            const int token = Block::column(block, v);
            const Floats product = mul_add(to_floats(totals[row][v]), unit, bias);
            store(scores + row * kSlab + token,
                  mul_add(product, load(scales + token), earlier(row, token)));
          }
        }
      };
      if (start) {
        add_to([&](int row, int token)
                   __attribute__((always_inline)) { return load(start + token) * multiples[row]; });
      } else {
        add_to([&](int row, int token)
                   __attribute__((always_inline)) { return load(scores + row * kSlab + token); });
      }
    }
    start = nullptr;
    biases += kIntegerRows;
    scales += kSlab;
  }
}

// One pass over a span of the values, for the rows of a bundle.
struct RoundedWeights {
  alignas(64) int32_t factors[kIntegerRows * kSteps];  // [row][word]
  float units[kIntegerRows];
};

// Adds the products times their units, and the centre if there is one, to `sums`, which is
// [slab][row][column]. There are weights for each span.
template <class Products, Packing kPacking, int kRows>
void multiply_values(Slabs slabs, const RoundedWeights* weights, const CentreTerm* centre,
                     float* __restrict sums, TilePrefetch& prefetch) {
  using Block = ProductBlock<Products, kPacking, true, kRows>;
  for (int slab = 0; slab < slabs.count; ++slab, sums += kIntegerRows * kSlab) {
    for (int block = 0; block < Block::kCount; ++block) {
      keep_rolled(block);
      prefetch.fetch<Block::kLines>();
      typename Block::Totals totals = {};
      Block::add(totals, slabs.words + slab * kSlabWords<kPacking>, block, weights->factors);
      Products::arrange_totals(totals);
      KVX_UNROLL
      for (int v = 0; v < Block::kVectors; ++v) {
        const int column = Block::column(block, v);
        Floats results[kRows];
        KVX_UNROLL
        for (int row = 0; row < kRows; ++row) {
          results[row] = mul_add(to_floats(totals[row][v]), splat(weights->units[row]),
                                 load(sums + row * kSlab + column));
        }
        if (centre) {
          const Floats values =
              load_centre<kPacking == Packing::kNone>(centre->values, slab * kSlab + column);
          KVX_UNROLL
          for (int row = 0; row < kRows; ++row)
            results[row] = mul_add(values, splat(centre->multiples[row]), results[row]);
        }
        KVX_UNROLL
        for (int row = 0; row < kRows; ++row) store(sums + row * kSlab + column, results[row]);
      }
    }
    if (slabs.per_span == 1) ++weights;
  }
}

}  // namespace kvx::KVX_ISA
