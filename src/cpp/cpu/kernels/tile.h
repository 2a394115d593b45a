// The decode kernel's inner loops: one head of a tile of tokens, straight from the stored bytes,
// for a *bundle* of up to 4 rows. Scores and weights are laid out as [token][padded row].
// `offset` is the head's in a slot, and the unit of work is one group of one token.
#pragma once

#include "cpu/kernels/stream.h"

namespace kvx::KVX_ISA {

inline constexpr int kBundle = 4;
constexpr int padded_rows(int rows) { return rows == 3 ? 4 : rows; }

// A row that is no whole number of groups ends with one that overlaps the one before it, so that
// no load leaves the row. Queries and sums have a place for each value of each group.
struct Groups {
  Groups(const Pool& pool, int values_, int bytes)
      : values(values_),
        count(static_cast<int>(ceil_div(pool.dim, values))),
        last_value(pool.dim - values),
        last_byte(static_cast<int>(info(pool.format).row_bytes(pool.dim)) - bytes),
        step(bytes),
        header_step(bytes) {
    const int header = info(pool.format).row_header_bytes;
    if (!header || pool.dim % values == 0) return;
    last_value = 2 * last_byte;
    step -= header;
    header_step = 0;
  }

  int first_value(int group) const { return std::min(group * values, last_value); }

  int values, count, last_value, last_byte;
  int step, header_step;  // they differ from a group's bytes where a row has one header
};

template <class C>
inline constexpr bool kUsesShorts = C::kHasShorts && kIntegerDots;

template <class C>
KVX_INLINE int64_t group_offset(int64_t group, int64_t step, int64_t last_byte) {
  if constexpr (C::kHasOffset) return std::min(group * step, last_byte);
  return C::kHasFactor ? group * C::kBytes : std::min(group * C::kBytes, last_byte);
}

// The two float16 numbers that start each group of a tile, as floats: the factor, then the offset
// or, without one, garbage. Gathering them through memory keeps the vector units for the products.
class Headers {
 public:
  KVX_INLINE Headers(const Tile& tile, int64_t offset, const Groups& groups) {
    const int count = groups.count, step = groups.header_step;
    uint32_t words[kMaxDim / kRowUnit * kTile];
    for (int group = 0; group < count; ++group, offset += step) {
      volatile uint32_t* const to = words + group * kTile;
      KVX_UNROLL
      for (int t = 0; t < kTile; ++t) to[t] = load<uint32_t>(tile.slots[t] + offset);
    }
    for (int group = 0; group < count; ++group) {
      KVX_UNROLL
      for (int i = 0; i < 2 * kTile; i += kLanes) {
        store(numbers_[group] + i, from_float16(load<Halves>(words + group * kTile + i / 2)));
      }
    }
  }

  KVX_INLINE Floats factor(int64_t group, int token) const { return splat(numbers_[group][2 * token]); }

  // The index-th vector of [token][kCopies], of the factors or with kSecond of the offsets.
  template <int kCopies, int kSecond, int kPart = 0>
  KVX_INLINE Floats spread(int group, int index) const {
    constexpr int kParts = std::max(kCopies / 2, 1), kFloats = 2 * kLanes / kCopies;
    if constexpr (kPart + 1 < kParts) {
      if (index % kParts != kPart) return spread<kCopies, kSecond, kPart + 1>(group, index);
    }
    const float* const at = numbers_[group] + (index - kPart) * kFloats;
    return shuffle<Spread<kCopies, kPart * kFloats + kSecond>>(load(at), load(at + (kCopies == 1) * kLanes));
  }

 private:
  template <int kCopies, int kFirst>
  struct Spread {
    static constexpr int of(int lane) { return kFirst + lane / kCopies * 2; }
  };

  alignas(64) float numbers_[kMaxDim / kRowUnit][2 * kTile];
};

struct NoHeaders {
  KVX_INLINE NoHeaders(const Tile&, int64_t, const Groups&) {}
};

template <class C>
using HeadersOf = std::conditional_t<C::kHasFactor, Headers, NoHeaders>;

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

// `queries` is [group][row][value], in floats or, for kUsesShorts, in shorts. Their sums follow.
template <class C, int kRows>
void score_tile(const Tile& tile, int64_t offset, const Groups& groups, const void* queries,
                float* scores, Lookahead& lookahead) {
  constexpr int kPadded = padded_rows(kRows), kTokens = kAccumulators / kPadded;
  constexpr int kStep = kUsesShorts<C> ? 2 * kLanes : kLanes, kParts = C::kValues / kStep;
  using Query = std::conditional_t<kUsesShorts<C>, Shorts, Floats>;
  using Sum = std::conditional_t<kUsesShorts<C> && !C::kHasFactor, Ints, Floats>;
  const int count = groups.count, last_byte = groups.last_byte;
  const int step = groups.step;
  [[maybe_unused]] const HeadersOf<C> headers(tile, offset, groups);

  for (int first = 0; first < kTile; first += kTokens) {
    const std::byte* keys[kTokens];
    KVX_UNROLL
    for (int t = 0; t < kTokens; ++t) keys[t] = tile.slots[first + t] + offset;
    // Compact rows need so few lines that fewer, larger turns are cheaper.
    constexpr int kTurn = std::min(C::kBytes < 64 ? 2 * kTokens : kTokens, kTile);
    if (first % kTurn == 0) lookahead.pace(kTurn * count);
    Sum sums[kTokens][kPadded] = {};
    const Query* query = static_cast<const Query*>(queries);
    for (int64_t group = 0; group < count; ++group, query += kRows * kParts) {
      const int64_t at = group_offset<C>(group, step, last_byte);
      if constexpr (kUsesShorts<C> && C::kHasFactor) {
        KVX_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Floats factor = headers.factor(group, first + t);
          Shorts key[kParts];
          KVX_UNROLL
          for (int part = 0; part < kParts; ++part) key[part] = C::shorts(keys[t] + at, part);
          KVX_UNROLL
          for (int row = 0; row < kRows; ++row) {
            Ints dot{};
            KVX_UNROLL
            for (int part = 0; part < kParts; ++part) {
              dot = dot_add(key[part], query[row * kParts + part], dot);
            }
            sums[t][row] = mul_add(to_floats(dot), factor, sums[t][row]);
          }
          // Holding the queries for the next token would push the sums out of the registers.
          asm volatile("" : "+r"(query));
        }
      } else {
        KVX_UNROLL
        for (int part = 0; part < kParts; ++part) {
          KVX_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            Query key;
            if constexpr (kUsesShorts<C>) {
              key = C::shorts(keys[t] + at, part);
            } else {
              key = C::decode(keys[t] + at, part);
              if constexpr (C::kHasFactor) key *= headers.factor(group, first + t);
            }
            KVX_UNROLL
            for (int row = 0; row < kRows; ++row) {
              if constexpr (kUsesShorts<C>) {
                sums[t][row] = dot_add(key, query[row * kParts + part], sums[t][row]);
              } else {
                sums[t][row] = mul_add(key, query[row * kParts + part], sums[t][row]);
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
  if constexpr (C::kHasOffset) {
    const float* const query_sums = static_cast<const float*>(queries) + count * kRows * C::kValues;
    add_key_offsets<kPadded>(headers, count, query_sums, scores);
  }
}

// Adds the weighted values to `sums`, which is [group][row][value]. The weighted offsets follow,
// as [group][lane of a row].
template <class C, int kRows>
void accumulate_tile(const Tile& tile, int64_t offset, const Groups& groups, const float* weights,
                     float* sums, Lookahead& lookahead) {
  constexpr int kPadded = padded_rows(kRows), kParts = C::kValues / kLanes;
  constexpr int kPassParts = std::min(kParts, kAccumulators / kPadded);
  [[maybe_unused]] constexpr int kVectors = kTile * kPadded / kLanes;
  const std::byte* const* const slots = tile.slots;
  [[maybe_unused]] const HeadersOf<C> headers(tile, offset, groups);
  [[maybe_unused]] float* const offset_sums = sums + groups.count * kRows * C::kValues;

  for (int group = 0; group < groups.count; ++group, sums += kRows * C::kValues) {
    const int64_t at = offset + group_offset<C>(group, groups.step, groups.last_byte);
    // Scaling a few weights by the group's factor is cheaper than scaling its values.
    [[maybe_unused]] float scaled[kTile * kPadded];
    if constexpr (C::kHasFactor) {
      KVX_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        store(scaled + i * kLanes, load(weights + i * kLanes) * headers.template spread<kPadded, 0>(group, i));
      }
      if constexpr (C::kHasOffset) {
        Floats total = load(offset_sums + group * kLanes);
        KVX_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          total = mul_add(load(weights + i * kLanes), headers.template spread<kPadded, 1>(group, i), total);
        }
        store(offset_sums + group * kLanes, total);
      }
    }
    const float* const weight = C::kHasFactor ? scaled : weights;

    KVX_UNROLL
    for (int first = 0; first < kParts; first += kPassParts) {
      if (C::kBytes >= 64 || first == 0)
        lookahead.pace(C::kBytes >= 64 ? kTile * kPassParts / kParts : kTile);
      Floats totals[kRows][kPassParts];
      KVX_UNROLL
      for (int i = 0; i < kRows * kPassParts; ++i) {
        const int row = i / kPassParts, part = i % kPassParts;
        totals[row][part] = load(sums + row * C::kValues + C::part_in_order(first + part) * kLanes);
      }
      KVX_PRAGMA(GCC unroll 4)
      for (int t = 0; t < kTile; ++t) {
        Floats value[kPassParts];
        KVX_UNROLL
        for (int part = 0; part < kPassParts; ++part) {
          value[part] = C::decode(slots[t] + at, C::part_in_order(first + part));
        }
        KVX_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats factor = splat(weight[t * kPadded + row]);
          KVX_UNROLL
          for (int part = 0; part < kPassParts; ++part) {
            totals[row][part] = mul_add(factor, value[part], totals[row][part]);
          }
        }
      }
      KVX_UNROLL
      for (int i = 0; i < kRows * kPassParts; ++i) {
        const int row = i / kPassParts, part = i % kPassParts;
        store(sums + row * C::kValues + C::part_in_order(first + part) * kLanes, totals[row][part]);
      }
    }
  }
}

// A codec's loops, for bundles of 1 to 4 rows.
struct TileCodec {
  int values, bytes;
  float unit;
  bool uses_shorts, has_offset;
  decltype(&score_tile<Float32, 1>) score[kBundle];
  decltype(&accumulate_tile<Float32, 1>) accumulate[kBundle];
};

template <class C>
struct TileCodecOf {
  static constexpr TileCodec kValue{
      C::kValues,
      C::kBytes,
      C::kUnit,
      kUsesShorts<C>,
      C::kHasOffset,
      {score_tile<C, 1>, score_tile<C, 2>, score_tile<C, 3>, score_tile<C, 4>},
      {accumulate_tile<C, 1>, accumulate_tile<C, 2>, accumulate_tile<C, 3>, accumulate_tile<C, 4>}};
};

inline const TileCodec& tile_codec(const Pool& pool) {
  return for_format<TileCodecOf>(pool.format);
}

}  // namespace kvx::KVX_ISA
