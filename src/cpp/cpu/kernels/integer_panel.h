// The prefill kernel's scores for integer keys. With queries rounded to 16 bits, one instruction
// does twice the multiply-adds that it does on floats, which makes the product 1.4 times as fast.
#pragma once

#include "cpu/kernels/panel.h"

namespace kvx::KVX_ISA {

// The layout of a key or a query as integers, which fits in the room of its floats. Pairs of 16-bit
// codes come first. Floats follow, at the indices that the last three fields give.
struct IntegerRow {
  explicit IntegerRow(int dim)
      : pairs(dim / 2),
        groups(dim / kGroupValues),
        scale(pairs),
        offsets(scale + 1),
        factors(offsets + groups) {}

  const int pairs;
  const int groups;
  const int scale;    // of the whole row
  const int offsets;  // of a key's groups, and the sums of a query's codes in them
  const int factors;  // of a key's groups
};

// Writes a stored key to `row`, as an IntegerRow.
template <class L>
void unpack_key(const std::byte* group, int dim, float scale, float* row) {
  const IntegerRow layout(dim);
  row[layout.scale] = scale * L::kUnit;
  for (int i = 0; i < layout.groups; ++i, group += L::kBytes) {
    KVX_UNROLL
    for (int part = 0; part < kGroupValues / 2 / kLanes; ++part) {
      store(row + i * kGroupValues / 2 + part * kLanes, L::shorts(group, part));
    }
    if constexpr (L::kHasFactor) row[layout.factors + i] = L::factor(group)[0];
    if constexpr (L::kHasOffset) row[layout.offsets + i] = L::offset(group)[0];
  }
}

// Turns a query into an IntegerRow in place. Keys with offsets hold a group's even values first, so
// their queries do too.
template <class L>
void round_query(float* row, int dim) {
  const IntegerRow layout(dim);
  const float scale = greatest_magnitude(row, dim) / INT16_MAX;
  [[maybe_unused]] float sums[kMaxDim / kGroupValues];
  for (int group = 0; group < layout.groups; ++group) {
    constexpr int kParts = kGroupValues / kLanes;
    Floats parts[kParts];
    Floats sum{};
    KVX_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] = load(row + group * kGroupValues + i * kLanes);
    KVX_UNROLL
    for (int i = 0; i < kParts; ++i) {
      Floats x = parts[i];
      if constexpr (L::kHasOffset) {
        const Floats a = parts[2 * i % kParts];
        const Floats b = parts[2 * i % kParts + 1];
        x = 2 * i < kParts ? shuffle<EverySecond<0>>(a, b) : shuffle<EverySecond<1>>(a, b);
      }
      const Ints codes = round_to_even(confine(x / scale, -INT16_MAX, INT16_MAX));
      store(row + (group * kGroupValues + i * kLanes) / 2, to_halves((Bits)codes));
      sum += to_floats(codes);
    }
    sums[group] = fold_sum(sum)[0];
  }
  row[layout.scale] = scale;
  if constexpr (L::kHasOffset) std::copy_n(sums, layout.groups, row + layout.offsets);
}

// Scores kCount keys, which lie `stride` apart, against a panel of queries.
template <class L, int kCount>
KVX_INLINE void score_keys(const float* keys, int64_t stride, const float* panel,
                           const IntegerRow& layout, float* scores) {
  // The pairs of codes that are summed as integers. The sum of 512 products fits in 32 bits.
  constexpr int kSpan = L::kHasFactor ? kGroupValues / 2 : 256;
  for (int first = 0; first < layout.pairs; first += kSpan) {
    Ints sums[kCount][kPanelVectors] = {};
    const int pairs = L::kHasFactor ? kSpan : std::min(kSpan, layout.pairs - first);
    const float* key = keys + first;
    const float* queries = panel + first * kPanel;
    KVX_PRAGMA(GCC unroll 2)
    for (int k = 0; k < pairs; ++k, ++key, queries += kPanel) {
      Shorts rows[kPanelVectors];
      KVX_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) rows[v] = load<Shorts>(queries + v * kLanes);
      KVX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto pair = (Shorts)(load<int32_t>(key + i * stride) - Ints{});
        KVX_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[i][v] = dot_add(pair, rows[v], sums[i][v]);
        }
      }
    }
    const int group = first / kSpan;
    const bool last = first + kSpan >= layout.pairs;
    KVX_UNROLL
    for (int i = 0; i < kCount * kPanelVectors; ++i) {
      const float* const key_row = keys + i / kPanelVectors * stride;
      const float* const rows = panel + i % kPanelVectors * kLanes;
      const Floats dots = to_floats(sums[i / kPanelVectors][i % kPanelVectors]);
      Floats score = first ? load(scores + i * kLanes) : Floats{};
      if constexpr (L::kHasFactor) {
        score = mul_add(dots, splat(key_row[layout.factors + group]), score);
      } else {
        score += dots;
      }
      if constexpr (L::kHasOffset) {
        const int at = layout.offsets + group;
        score = mul_add(load(rows + at * kPanel), splat(key_row[at]), score);
      }
      if (last) score = score * load(rows + layout.scale * kPanel) * key_row[layout.scale];
      store(scores + i * kLanes, score);
    }
  }
}

// Scores an even number of keys. It reports count * dim of work to the lookahead.
template <class L>
void score_integers(const float* keys, int64_t stride, int count, const float* panel, int dim,
                    float* scores, RowLookahead& lookahead) {
  const IntegerRow layout(dim);
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    lookahead.pace(4 * dim);
    score_keys<L, 4>(keys + i * stride, stride, panel, layout, scores + i * kPanel);
  }
  if (i < count) score_keys<L, 2>(keys + i * stride, stride, panel, layout, scores + i * kPanel);
}

// A format's functions from above. All are null for keys that are scored as floats.
struct IntegerScorer {
  decltype(&unpack_key<Loads<Int8>>) unpack;
  decltype(&round_query<Loads<Int8>>) round;
  decltype(&score_integers<Loads<Int8>>) score;
};

template <class Codec>
struct IntegerScorerOf {
  static constexpr IntegerScorer kValue{};
};

template <class Codec>
  requires(kIntegerPanels && Loads<Codec>::kHasShorts)
struct IntegerScorerOf<Codec> {
  using L = Loads<Codec>;
  static constexpr IntegerScorer kValue{unpack_key<L>, round_query<L>, score_integers<L>};
};

inline IntegerScorer integer_scorer(const StoredRows& keys) {
  return keys.dim % kGroupValues == 0 ? for_format<IntegerScorerOf>(keys.format) : IntegerScorer{};
}

}  // namespace kvx::KVX_ISA
