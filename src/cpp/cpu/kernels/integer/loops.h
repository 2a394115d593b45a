// The integer kernel's loops for one way to multiply, as a table. The rest of the kernel is the
// same for all ways, and is compiled once.
#pragma once

#include "cpu/kernels/integer/staging.h"
#include "cpu/kernels/sketch/products.h"

namespace kvx::KVX_ISA {

struct StagingLoops {
  int factor_words;  // of a row in a slab
  int slab_words;    // as it is staged
  int greatest_factor;
  bool has_unsigned_factors;
  bool scales_pairs;
  bool limits_pairs;
  int code_excess;  // what staging adds to a code
  // Which of a row's 32 codes lands at each position of a slab: a term of keys, or a column of
  // values. Codes count by bytes, and the high half of byte i is code 16 + i.
  std::array<uint8_t, kSlab> code_at;
  void (*stage)(const std::byte* const* tile, SlabOffsets offsets, int32_t* slabs,
                TilePrefetch& prefetch);
};

// The arrays of functions go by the number of rows, from 1.
struct KeyLoops : StagingLoops {
  void (*round_query_slab)(const float* units, int32_t* coarse, int32_t* fine, float (&sums)[2]);
  void (*multiply[kIntegerRows])(Slabs slabs, const RoundedQueries& queries, const float* scales,
                                 const float* start, const float* multiples, float* scores,
                                 TilePrefetch& prefetch);
};

struct ValueLoops : StagingLoops {
  void (*round_weights[kIntegerRows])(const float* weights, const float* scales, unsigned refined,
                                      float zero, Floats* offsets, RoundedWeights& coarse,
                                      RoundedWeights& fine);
  void (*multiply[kIntegerRows])(Slabs slabs, const RoundedWeights* weights,
                                 const CentreTerm* centre, float* sums, TilePrefetch& prefetch);
};

template <class Products, Packing kPacking, bool kOfValues>
consteval StagingLoops make_staging_loops() {
  constexpr bool kFlips = kPacking == Packing::kNone && Products::kFlipsCodes;
  StagingLoops loops{.factor_words = kFactorWords<Products>,
                     .slab_words = kSlabWords<kPacking>,
                     .greatest_factor = Products::kGreatestFactor,
                     .has_unsigned_factors = Products::kHasUnsignedFactors,
                     .scales_pairs = Products::kScalesPairs,
                     .limits_pairs = Products::kLimitsPairs,
                     .code_excess = kFlips ? 128 : 0};
  for (int i = 0; i < kSlab; ++i) {
    loops.code_at[i] = kOfValues && kPacking == Packing::kNone ? byte_code_at(i) : i;
  }
  if constexpr (kOfValues) {
    loops.stage = stage_values<kFlips, kPacking>;
  } else {
    loops.stage = stage_keys<kFlips, kPacking>;
  }
  return loops;
}

template <class Products, Packing kPacking>
inline constexpr KeyLoops kKeyLoops{make_staging_loops<Products, kPacking, false>(),
                                    round_query_slab<RoundingOf<Products>>,
                                    {multiply_keys<Products, kPacking, 1 + Products::kPadsRows>,
                                     multiply_keys<Products, kPacking, 2>,
                                     multiply_keys<Products, kPacking, 3 + Products::kPadsRows>,
                                     multiply_keys<Products, kPacking, 4>}};

template <class Products, Packing kPacking>
inline constexpr ValueLoops kValueLoops{
    make_staging_loops<Products, kPacking, true>(),
    {round_weights<RoundingOf<Products>, 1>, round_weights<RoundingOf<Products>, 2>,
     round_weights<RoundingOf<Products>, 3>, round_weights<RoundingOf<Products>, 4>},
    {multiply_values<Products, kPacking, 1 + Products::kPadsRows>,
     multiply_values<Products, kPacking, 2>,
     multiply_values<Products, kPacking, 3 + Products::kPadsRows>,
     multiply_values<Products, kPacking, 4>}};

// The loops of keys, or of values, for each kind of code.
template <class Loops>
struct LoopsByCode {
  const Loops& nibbles;
  const Loops& bytes;
};

// With many rows, it pays to unpack a tile's nibbles once. These are for full bundles.
struct UnpackedLoops {
  std::remove_extent_t<decltype(KeyLoops::multiply)> multiply_keys;
  std::remove_extent_t<decltype(ValueLoops::multiply)> multiply_values;
};

// Phones would rather have the smaller library.
#ifdef __x86_64__
inline constexpr bool kUnpacksNibbles = true;
#else
inline constexpr bool kUnpacksNibbles = false;
#endif

template <class Products>
consteval UnpackedLoops make_unpacked_loops() {
  if constexpr (kUnpacksNibbles) {
    return {multiply_keys<Products, Packing::kNone, kIntegerRows>,
            multiply_values<Products, Packing::kNone, kIntegerRows>};
  } else {
    return {};
  }
}

struct IntegerLoops {
  // Whether they beat the kernels on floats. If not, they serve only what those cannot read fast.
  bool are_fast;
  LoopsByCode<KeyLoops> keys;
  LoopsByCode<ValueLoops> values;
  UnpackedLoops unpacked;
  SketchLoops sketches;
};

// Weights are not negative, so those for 8-bit values may be unsigned and gain a bit. Those for
// 4-bit values keep their sign, as q4_0's scales have one.
template <class Nibbles, class ByteKeys, class ByteValues, bool kAreFast = true>
inline constexpr IntegerLoops kIntegerLoops{
    kAreFast,
    {kKeyLoops<Nibbles, Packing::kNibbles>, kKeyLoops<ByteKeys, Packing::kNone>},
    {kValueLoops<Nibbles, Packing::kNibbles>, kValueLoops<ByteValues, Packing::kNone>},
    make_unpacked_loops<Nibbles>(),
    kSketchLoops<Nibbles>};

}  // namespace kvx::KVX_ISA
