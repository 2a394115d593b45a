// The decode kernel's loops for float16 on Arm CPUs with FMLAL, which multiplies two float16
// numbers and adds the product to a float. Queries and weights are rounded to float16, and no code
// is widened.
// neon_products.h says why the assembly is volatile.
#pragma once

namespace kvx::neon {

struct HalfLoads : Loads<Float16> {
  static constexpr bool kHasShorts = true;
  static constexpr bool kHasHalves = true;

  KVX_INLINE static Shorts shorts(const std::byte* group, int part) {
    return load<Shorts>(group + part * sizeof(Shorts));
  }
  KVX_INLINE static Floats half_dot_add(Shorts a, Shorts b, Floats sums, int half) {
    if (half == 0) {
      asm volatile(KVX_ALLOW_NEWER "fmlal %0.4s, %1.4h, %2.4h" : "+w"(sums) : "w"(a), "w"(b));
    } else {
      asm volatile(KVX_ALLOW_NEWER "fmlal2 %0.4s, %1.4h, %2.4h" : "+w"(sums) : "w"(a), "w"(b));
    }
    return sums;
  }
};

// Adds 8 values times one lane of `weights` to two vectors of sums.
template <int kLane>
KVX_INLINE void add_weighted_halves(Floats* sums, Shorts values, Shorts weights) {
  asm volatile(KVX_ALLOW_NEWER "fmlal %0.4s, %1.4h, %2.h[%c3]"
               : "+w"(sums[0])
               : "w"(values), "x"(weights), "i"(kLane));
  asm volatile(KVX_ALLOW_NEWER "fmlal2 %0.4s, %1.4h, %2.h[%c3]"
               : "+w"(sums[1])
               : "w"(values), "x"(weights), "i"(kLane));
}

// A tile's weights as float16. Each row's have a unit, so that a faint tile does not underflow.
template <int kPadded>
struct HalfWeights {
  static constexpr int kTokensPerVector = 2 * kLanes / kPadded;

  KVX_INLINE explicit HalfWeights(const float* weights) {
    constexpr float kLeastWeight = 1e-33f;  // With this floor, no reciprocal overflows.
    constexpr float kGreatest = 0x1p15f;
    Floats greatest = splat(kLeastWeight);
    KVX_UNROLL
    for (int i = 0; i < kTile * kPadded; i += kLanes) greatest = max(load(weights + i), greatest);
    greatest = fold_max<kPadded>(greatest);
    units = greatest * (1 / kGreatest);
    const Floats reciprocals = kGreatest / greatest;
    KVX_UNROLL
    for (int i = 0; i < kTile * kPadded; i += kLanes) {
      store(halves + i, to_float16(load(weights + i) * reciprocals));
    }
  }

  Floats units;
  uint16_t halves[kTile * kPadded];
};

// Adds the values at an offset in the tokens that one vector of weights is for.
template <int kRows, int kParts, int... kLane>
KVX_INLINE void add_half_tokens(Floats (&totals)[kRows][kParts], const std::byte* const* slots,
                                int64_t at, Shorts weights, std::integer_sequence<int, kLane...>) {
  constexpr int kPadded = padded_rows(kRows);
  Shorts values[sizeof...(kLane) / kPadded][kParts / 2];
  KVX_UNROLL
  for (int i = 0; i < int{sizeof values / sizeof(Shorts)}; ++i) {
    values[i / (kParts / 2)][i % (kParts / 2)] =
        HalfLoads::shorts(slots[i / (kParts / 2)] + at, i % (kParts / 2));
  }
  const auto add_lane = [&]<int kIndex>() __attribute__((always_inline)) {
    if constexpr (kIndex % kPadded < kRows) {
      KVX_UNROLL
      for (int part = 0; part < kParts / 2; ++part) {
        add_weighted_halves<kIndex>(totals[kIndex % kPadded] + 2 * part,
                                    values[kIndex / kPadded][part], weights);
      }
    }
  };
  (add_lane.template operator()<kLane>(), ...);
}

// It does what accumulate_tile does.
template <int kRows>
void accumulate_halves(const Tile& tile, int64_t offset, const Groups& groups, const float* weights,
                       float* sums, Lookahead& lookahead) {
  constexpr int kPadded = padded_rows(kRows);
  constexpr int kParts = 4;  // of each row at once
  const HalfWeights<kPadded> rounded(weights);
  for (int group = 0; group < groups.count; ++group, sums += kRows * kGroupValues) {
    lookahead.pace(kTile);
    const int64_t start = offset + group_offset<HalfLoads>(group, groups.step, groups.last_byte);
    for (int first = 0; first < kGroupValues; first += kParts * kLanes) {
      keep_rolled(first);
      Floats totals[kRows][kParts] = {};
      KVX_PRAGMA(GCC unroll 2)
      for (int t = 0; t < kTile; t += rounded.kTokensPerVector) {
        add_half_tokens(totals, tile.slots + t, start + first * sizeof(uint16_t),
                        load<Shorts>(rounded.halves + t * kPadded),
                        std::make_integer_sequence<int, 2 * kLanes>{});
      }
      KVX_UNROLL
      for (int i = 0; i < kRows * kParts; ++i) {
        float* const at = sums + i / kParts * kGroupValues + first + i % kParts * kLanes;
        store(at,
              mul_add(totals[i / kParts][i % kParts], splat(rounded.units[i / kParts]), load(at)));
      }
    }
  }
}

inline constexpr TileCodec kHalfCodec{
    .values = kGroupValues,
    .bytes = HalfLoads::kBytes,
    .unit = HalfLoads::kUnit,
    .uses_shorts = true,
    .uses_halves = true,
    .score = {score_tile<HalfLoads, 1, false>, score_tile<HalfLoads, 2, false>,
              score_tile<HalfLoads, 3, false>, score_tile<HalfLoads, 4, false>},
    .accumulate = {accumulate_halves<1>, accumulate_halves<2>, accumulate_halves<3>,
                   accumulate_halves<4>}};

inline const TileCodec& half_tile_codec(const StoredRows& stored, Precision precision) {
  const bool rounds = precision == Precision::kFast && stored.format == Format::kFloat16;
  return rounds ? kHalfCodec : tile_codec<true>(stored);
}

}  // namespace kvx::neon
