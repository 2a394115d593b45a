// The decode kernel's inner loops: one head of a tile of tokens, straight from the stored bytes,
// for a *bundle* of up to 4 rows. Scores and weights are laid out as [token][padded row].
// `offset` is where the head starts in a slot, and L is a format's Loads. For Lookahead::pace, the
// unit of work is one group of one token.
#pragma once

#include "cpu/kernels/groups.h"

namespace kvx::KVX_ISA {

inline constexpr int kBundle = 4;
constexpr int padded_rows(int rows) { return rows == 3 ? 4 : rows; }

// Whether codes are decoded by looking them up in a vector of the 16 values that they can have.
template <class L>
inline constexpr bool kLooksUp = L::kNibblesAt > 0 && kLanes == 16;
// Whether keys are multiplied as 16-bit integers, with queries that are rounded to those.
template <class L>
inline constexpr bool kUsesShorts = L::kHasShorts && kIntegerDots && !kLooksUp<L>;
// Whether the groups' offsets are summed apart from their codes.
template <class L>
inline constexpr bool kSumsOffsets = L::kHasOffset && !kLooksUp<L>;

// Where a group starts in a row. Groups says why the last may start early.
template <class L>
KVX_INLINE int64_t group_offset(int64_t group, int64_t step, int64_t last_byte) {
  if constexpr (L::kHasOffset) return std::min(group * step, last_byte);
  return L::kHasFactor ? group * L::kBytes : std::min(group * L::kBytes, last_byte);
}

template <class L>
using HeadersOf = std::conditional_t<kLooksUp<L>, Tables<L>,
                                     std::conditional_t<L::kHasFactor, Headers, NoHeaders>>;

// Products of float16 take two turns, one for each half of the lanes. A sum gets other work between
// them.
template <class L>
inline constexpr int kHalves = L::kHasHalves ? 2 : 1;

template <class L, class Factor, class Sum>
KVX_INLINE Sum add_products(Factor a, Factor b, Sum sums, [[maybe_unused]] int half) {
  if constexpr (L::kHasHalves) {
    return L::half_dot_add(a, b, sums, half);
  } else if constexpr (std::is_same_v<Factor, Shorts>) {
    return dot_add(a, b, sums);
  } else {
    return mul_add(a, b, sums);
  }
}

// A group's integer keys, ready to meet several rows of queries.
template <class L, bool kOctets>
class IntegerKey {
 public:
  KVX_INLINE explicit IntegerKey(const std::byte* group) {
    KVX_UNROLL
    for (int part = 0; part < kParts; ++part) parts_[part] = L::shorts(group, part);
  }
  KVX_INLINE Ints dot(const Shorts* query) const {
    Ints sums{};
    KVX_UNROLL
    for (int part = 0; part < kParts; ++part) sums = dot_add(parts_[part], query[part], sums);
    return sums;
  }

 private:
  static constexpr int kParts = kGroupValues / (2 * kLanes);
  Shorts parts_[kParts];
};

// The same key for octet_dot_add. Its queries are laid out as their 32 high bytes and then their 32
// low ones, which gives the same result.
template <class L>
class IntegerKey<L, true> {
 public:
  KVX_INLINE explicit IntegerKey(const std::byte* group)
      : first_(L::octets(group, 0)), second_(L::octets(group, 1)) {}
  KVX_INLINE Ints dot(const Shorts* query) const {
    return add(query + 2, add(query, Ints{}) * 256);
  }

 private:
  KVX_INLINE Ints add(const Shorts* query, Ints sums) const {
    return octet_dot_add(second_, load<Octets>(query + 1),
                         octet_dot_add(first_, load<Octets>(query), sums));
  }
  const Octets first_, second_;
};

// Adds each group's offset times the sum of the queries there, which is [group][lane of a row].
template <int kPadded>
KVX_INLINE void add_key_offsets(const Headers& headers, int groups, const float* query_sums,
                                float* scores) {
  constexpr int kVectors = kTile * kPadded / kLanes;
  Floats sums[kVectors];
  KVX_UNROLL
  for (int i = 0; i < kVectors; ++i) sums[i] = load(scores + i * kLanes);
  for (int group = 0; group < groups; ++group) {
    const Floats query = load(query_sums + group * kLanes);
    KVX_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      sums[i] = mul_add(headers.spread<kPadded, 1>(group, i), query, sums[i]);
    }
  }
  KVX_UNROLL
  for (int i = 0; i < kVectors; ++i) store(scores + i * kLanes, sums[i]);
}

// Writes the dot products of a tile's keys with kRows queries. `queries` is [group][row][value], in
// floats or, for kUsesShorts, in shorts. For kSumsOffsets, each group's sums of them follow.
template <class L, int kRows, bool kOctets>
void score_tile(const Tile& tile, int64_t offset, const Groups& groups, const void* queries,
                float* scores, Lookahead& lookahead) {
  constexpr int kPadded = padded_rows(kRows);
  constexpr int kTokens = kAccumulators / kPadded;  // that are scored at once
  constexpr int kStep = kUsesShorts<L> ? 2 * kLanes : kLanes;
  constexpr int kParts = kGroupValues / kStep;
  using Query = std::conditional_t<kUsesShorts<L>, Shorts, Floats>;
  using Sum = std::conditional_t<kUsesShorts<L> && !L::kHasFactor && !L::kHasHalves, Ints, Floats>;
  const int count = groups.count;
  const int last_byte = groups.last_byte;
  const int step = groups.step;
  [[maybe_unused]] const HeadersOf<L> headers(tile, offset, groups);

  for (int first = 0; first < kTile; first += kTokens) {
    const std::byte* keys[kTokens];
    KVX_UNROLL
    for (int t = 0; t < kTokens; ++t) keys[t] = tile.slots[first + t] + offset;
    // Compact rows need so few cache lines that it is cheaper to prefetch for more tokens at once.
    constexpr int kTurn = std::min(L::kBytes < 64 ? 2 * kTokens : kTokens, kTile);
    if (first % kTurn == 0) lookahead.pace(kTurn * count);
    Sum sums[kTokens][kPadded] = {};
    const Query* query = static_cast<const Query*>(queries);
    for (int64_t group = 0; group < count; ++group, query += kRows * kParts) {
      const int64_t at = group_offset<L>(group, step, last_byte);
      if constexpr (kOctets || (kUsesShorts<L> && L::kHasFactor)) {
        KVX_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const IntegerKey<L, kOctets> key(keys[t] + at);
          if constexpr (L::kHasFactor) {
            const Floats factor = headers.factor(group, first + t);
            KVX_UNROLL
            for (int row = 0; row < kRows; ++row) {
              sums[t][row] =
                  mul_add(to_floats(key.dot(query + row * kParts)), factor, sums[t][row]);
            }
          } else {
            KVX_UNROLL
            for (int row = 0; row < kRows; ++row) sums[t][row] += key.dot(query + row * kParts);
          }
          // Holding the queries for the next token would push the sums out of the registers.
          if constexpr (!kOctets) asm volatile("" : "+r"(query));
        }
      } else {
        KVX_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const auto key = [&](int t) __attribute__((always_inline)) -> Query {
            if constexpr (kUsesShorts<L>) {
              return L::shorts(keys[t] + at, part);
            } else if constexpr (kLooksUp<L>) {
              return headers.decode(keys[t] + at, part, group, first + t);
            } else if constexpr (L::kHasFactor) {
              return L::decode(keys[t] + at, part) * headers.factor(group, first + t);
            } else {
              return L::decode(keys[t] + at, part);
            }
          };
          // The keys or the queries, whichever are fewer, stay in registers. The others are loaded
          // once.
          if constexpr (kTokens <= kRows) {
            Query held[kTokens];
            KVX_UNROLL
            for (int t = 0; t < kTokens; ++t) held[t] = in_register(key(t));
            KVX_UNROLL
            for (int row = 0; row < kRows; ++row) {
              const Query row_query = in_register(query[row * kParts + part]);
              KVX_UNROLL
              for (int i = 0; i < kHalves<L> * kTokens; ++i) {
                const int t = i % kTokens;
                sums[t][row] = add_products<L>(held[t], row_query, sums[t][row], i / kTokens);
              }
            }
          } else {
            Query held[kRows];
            KVX_UNROLL
            for (int row = 0; row < kRows; ++row) {
              held[row] = in_register(query[row * kParts + part]);
            }
            KVX_UNROLL
            for (int t = 0; t < kTokens; ++t) {
              const Query token_key = key(t);
              KVX_UNROLL
              for (int i = 0; i < kHalves<L> * kRows; ++i) {
                const int row = i % kRows;
                sums[t][row] = add_products<L>(token_key, held[row], sums[t][row], i / kRows);
              }
            }
          }
        }
      }
    }
    Floats dots[kAccumulators];
    KVX_UNROLL
    for (int i = 0; i < kAccumulators; ++i) {
      dots[i] = __builtin_convertvector(sums[i / kPadded][i % kPadded], Floats);
    }
    KVX_UNROLL
    for (int i = 0; i < kAccumulators; i += kLanes) {
      store(scores + first * kPadded + i, sum_each(dots + i));
    }
  }
  if constexpr (kSumsOffsets<L>) {
    const float* const query_sums =
        static_cast<const float*>(queries) + count * kRows * kGroupValues;
    add_key_offsets<kPadded>(headers, count, query_sums, scores);
  }
}

// Adds the parts [first, first + kCount) of kGroups groups' weighted values to their sums.
// decode(token, group, part) counts from the first of those groups.
template <class L, int kRows, int kTokens, int kGroups, int kCount, class Decode>
KVX_INLINE void accumulate_parts(int first, const float* weights, float* sums,
                                 const Decode& decode) {
  constexpr int kWidth = kGroups * kCount;
  const auto place = [&](int row, int i) {
    return sums + (i / kCount * kRows + row) * kGroupValues +
           L::part_in_order(first + i % kCount) * kLanes;
  };
  Floats totals[kRows][kWidth];
  KVX_UNROLL
  for (int i = 0; i < kRows * kWidth; ++i) {
    totals[i / kWidth][i % kWidth] = load(place(i / kWidth, i % kWidth));
  }
  KVX_PRAGMA(GCC unroll 8)
  for (int t = 0; t < kTokens; ++t) {
    Floats value[kWidth];
    KVX_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      value[i] = decode(t, i / kCount, L::part_in_order(first + i % kCount));
    }
    KVX_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(weights[t * padded_rows(kRows) + row]);
      KVX_UNROLL
      for (int i = 0; i < kWidth; ++i) totals[row][i] = mul_add(factor, value[i], totals[row][i]);
    }
  }
  KVX_UNROLL
  for (int i = 0; i < kRows * kWidth; ++i) {
    store(place(i / kWidth, i % kWidth), totals[i / kWidth][i % kWidth]);
  }
}

// Multiplies a tile's weights by a group's factors, which is cheaper than scaling its values. It
// also adds the weighted offsets to `offset_sums`.
template <class L, int kPadded>
KVX_INLINE void scale_weights(const Headers& headers, int group, const float* weights,
                              float* scaled, float* offset_sums) {
  Floats total = L::kHasOffset ? load(offset_sums) : Floats{};
  KVX_UNROLL
  for (int i = 0; i < kTile * kPadded / kLanes; ++i) {
    const Floats weight = load(weights + i * kLanes);
    store(scaled + i * kLanes, weight * headers.spread<kPadded, 0>(group, i));
    if constexpr (L::kHasOffset)
      total = mul_add(weight, headers.spread<kPadded, 1>(group, i), total);
  }
  if constexpr (L::kHasOffset) store(offset_sums, total);
}

// Adds the weighted values to `all_sums`, which is [group][row][value]. The weighted offsets
// follow, as [group][lane of a row].
template <class L, int kRows>
void accumulate_tile(const Tile& tile, int64_t offset, const Groups& groups, const float* weights,
                     float* all_sums, Lookahead& lookahead) {
  constexpr int kPadded = padded_rows(kRows);
  constexpr int kParts = kGroupValues / kLanes;
  constexpr int kPassParts = std::min(kParts, kAccumulators / kPadded);
  constexpr bool kScalesWeights = L::kHasFactor && !kLooksUp<L>;
  // Wide slots are often a multiple of 2 KiB apart, and then 16 of them overflow a set of the L1
  // cache.
  constexpr int kTokens = L::kBytes < 64 ? kTile : kTile / 2;
  [[maybe_unused]] const HeadersOf<L> headers(tile, offset, groups);
  [[maybe_unused]] float* const offset_sums = all_sums + groups.count * kRows * kGroupValues;
  const int count = groups.count;
  const int step = groups.step;
  const int last_byte = groups.last_byte;

  KVX_PRAGMA(GCC unroll 1)
  for (int start = 0; start < kTile; start += kTokens, weights += kTokens * kPadded) {
    const std::byte* const* const slots = tile.slots + start;
    float* sums = all_sums;
    for (int group = 0; group < count; ++group, sums += kRows * kGroupValues) {
      const int64_t at[] = {offset + group_offset<L>(group, step, last_byte),
                            offset + group_offset<L>(group + 1, step, last_byte)};
      const auto decode = [&](int t, int next, int part) __attribute__((always_inline)) {
        if constexpr (kLooksUp<L>) {
          return headers.decode(slots[t] + at[next], part, group + next, t);
        } else {
          return L::decode(slots[t] + at[next], part);
        }
      };
      // With the registers for it, two compact groups share each weight's load.
      if constexpr (!kScalesWeights && L::kBytes < 64 && 2 * kParts * kPadded <= kAccumulators &&
                    kRows > 2) {
        if (group + 1 < count) {
          lookahead.pace(2 * kTokens);
          accumulate_parts<L, kRows, kTokens, 2, kParts>(0, weights, sums, decode);
          ++group;
          sums += kRows * kGroupValues;
          continue;
        }
      }
      [[maybe_unused]] float scaled[kTile * kPadded];
      if constexpr (kScalesWeights) {
        scale_weights<L, kPadded>(headers, group, weights, scaled, offset_sums + group * kLanes);
      }
      lookahead.pace(kTokens);
      KVX_UNROLL
      for (int first = 0; first < kParts; first += kPassParts) {
        accumulate_parts<L, kRows, kTokens, 1, kPassParts>(first, kScalesWeights ? scaled : weights,
                                                           sums, decode);
      }
    }
  }
}

// A format's loops, for bundles of 1 to 4 rows. All are null for a format without tuned loads.
struct TileCodec {
  // Whether the loops can read rows of this size.
  bool reads(int dim) const { return score[0] && dim >= kGroupValues; }

  int values;  // in a group
  int bytes;   // of a group
  float unit;
  bool uses_shorts;
  bool uses_octets;
  bool uses_halves;
  bool sums_offsets;
  bool interleaves;  // whether a group's even values come before its odd ones
  decltype(&score_tile<Loads<Float32>, 1, false>) score[kBundle];
  decltype(&accumulate_tile<Loads<Float32>, 1>) accumulate[kBundle];
};

template <class Codec, bool kOctetDots>
constexpr TileCodec make_tile_codec() {
  if constexpr (kHasLoads<Codec>) {
    using L = Loads<Codec>;
    constexpr bool kOctets = kOctetDots && kUsesShorts<L>;
    return {.values = kGroupValues,
            .bytes = L::kBytes,
            .unit = L::kUnit,
            .uses_shorts = kUsesShorts<L>,
            .uses_octets = kOctets,
            .sums_offsets = kSumsOffsets<L>,
            .interleaves = L::kHasOffset,
            .score = {score_tile<L, 1, kOctets>, score_tile<L, 2, kOctets>,
                      score_tile<L, 3, kOctets>, score_tile<L, 4, kOctets>},
            .accumulate = {accumulate_tile<L, 1>, accumulate_tile<L, 2>, accumulate_tile<L, 3>,
                           accumulate_tile<L, 4>}};
  } else {
    return {};
  }
}

template <bool kOctetDots>
struct TileCodecs {
  template <class Codec>
  struct Of {
    static constexpr TileCodec kValue = make_tile_codec<Codec, kOctetDots>();
  };
};

template <bool kOctetDots = false>
const TileCodec& tile_codec(const StoredRows& stored, Precision = Precision::kExact) {
  return for_format<TileCodecs<kOctetDots>::template Of>(stored.format);
}

}  // namespace kvx::KVX_ISA
