// Turns the rows of 32 tokens into slabs. A slab has 16 bytes of each row if its codes have 4 bits,
// and else 32. Rows come apart and meet again in pieces of 16 bytes, as that is how far the cheap
// shuffles reach.
#pragma once

#include "cpu/kernels/integer/factors.h"

namespace kvx::KVX_ISA {

// Staging uses vectors of one piece or two.
inline constexpr int kPieces = kLanes > 4 ? 2 : 1;
inline constexpr int kStagedWords = 4 * kPieces;

template <class Lane, int kCount = kPieces>
using Pieces [[gnu::vector_size(16 * kCount)]] = Lane;
using Words = Pieces<int32_t>;

// In each piece: the first (or second) halves of `a` and `b`, lane by lane in turns.
template <class Lane, int kHalf, int... Index>
KVX_INLINE Words zip(Words a, Words b, std::integer_sequence<int, Index...>) {
  constexpr int kCount = 16 / sizeof(Lane);
  return (Words)__builtin_shufflevector((Pieces<Lane>)a, (Pieces<Lane>)b,
                                        (Index % 2 * kPieces * kCount + Index / kCount * kCount +
                                         (kHalf * kCount + Index % kCount) / 2)...);
}

template <class Lane, int kHalf>
KVX_INLINE Words zip(Words a, Words b) {
  return zip<Lane, kHalf>(a, b, std::make_integer_sequence<int, sizeof(Words) / sizeof(Lane)>{});
}

// Zips four vectors, by lanes of type `Narrow` and then of type `Wide`.
template <class Narrow, class Wide>
KVX_INLINE void zip_four(Words (&x)[4]) {
  const Words a = zip<Narrow, 0>(x[0], x[1]);
  const Words b = zip<Narrow, 1>(x[0], x[1]);
  const Words c = zip<Narrow, 0>(x[2], x[3]);
  const Words d = zip<Narrow, 1>(x[2], x[3]);
  x[0] = zip<Wide, 0>(a, c);
  x[1] = zip<Wide, 1>(a, c);
  x[2] = zip<Wide, 0>(b, d);
  x[3] = zip<Wide, 1>(b, d);
}

// A piece of the first row and, if vectors have room, one of the second.
KVX_INLINE Words load_pieces(const std::byte* first, [[maybe_unused]] const std::byte* second) {
#if KVX_LANES > 4
  return (Words)load_two_pieces(first, second);
#else
  return load<Words>(first);
#endif
}

template <bool kFlips>
KVX_INLINE Words as_codes(Words signed_bytes) {
  return kFlips ? signed_bytes ^ static_cast<int32_t>(0x80808080) : signed_bytes;
}

// Where the codes of each slab start in a row. This fits in two registers.
struct SlabOffsets {
  KVX_INLINE int64_t of(int slab) const {
    const int64_t start = int64_t{slab} * step;
    return first + (start < last ? start : last);
  }

  int64_t first;
  int16_t step;
  int16_t last;  // The last slab starts early if it would end past the row.
  int32_t slabs;
};

template <bool kFlips, Packing kPacking>
void stage_keys(const std::byte* const* tile, SlabOffsets offsets, int32_t* slabs,
                TilePrefetch& prefetch) {
  for (int token = 0; token < kSlab; token += kStagedWords) {
    const std::byte* rows[kStagedWords];
    KVX_UNROLL
    for (int i = 0; i < kStagedWords; ++i) rows[i] = tile[token + i];
    int32_t* slab = slabs + token;
    for (int index = 0; index < offsets.slabs; ++index, slab += kSlabWords<kPacking>) {
      prefetch.fetch<1>();
      KVX_UNROLL
      for (int piece = 0; piece < (kPacking == Packing::kNibbles ? 1 : 2); ++piece) {
        const int64_t at = offsets.of(index) + 16 * piece;
        Words x[4];
        KVX_UNROLL
        for (int i = 0; i < 4; ++i)
          x[i] = load_pieces(rows[i] + at, rows[kStagedWords - 4 + i] + at);
        zip_four<int32_t, int64_t>(x);
        KVX_UNROLL
        for (int i = 0; i < 4; ++i) {
          int32_t* const step = slab + (4 * piece + i) * kSlab;
          store(step, kPacking == Packing::kNone ? as_codes<kFlips>(x[i]) : x[i]);
        }
      }
    }
  }
}

// Which of a row's 32 codes lands in a column of a slab of 8-bit values.
constexpr int byte_code_at(int column) {
  if (kPieces == 1) return column;
  return column % 8 / 4 * 16 + column / 8 * 4 + column % 4;
}

// Stages 4-bit values: a step for each piece of a vector.
KVX_INLINE void stage_nibble_steps(const std::byte* const* rows, int64_t at, int32_t* to) {
  Words x[4];
  KVX_UNROLL
  for (int i = 0; i < 4; ++i) x[i] = load_pieces(rows[i] + at, rows[kStagedWords - 4 + i] + at);
  zip_four<int8_t, int16_t>(x);
#if KVX_LANES > 4
  KVX_UNROLL
  for (int i = 0; i < 4; i += 2) {
    store(to + 4 * i, __builtin_shufflevector(x[i], x[i + 1], 0, 1, 2, 3, 8, 9, 10, 11));
    store(to + 4 * i + 16, __builtin_shufflevector(x[i], x[i + 1], 4, 5, 6, 7, 12, 13, 14, 15));
  }
#else
  KVX_UNROLL
  for (int i = 0; i < 4; ++i) store(to + 4 * i, x[i]);
#endif
}

// Stages one step of 8-bit values.
template <bool kFlips>
KVX_INLINE void stage_byte_step(const std::byte* const* rows, int64_t at, int32_t* to) {
  KVX_UNROLL
  for (int done = 0; done < kSlab; done += 4 * kStagedWords) {
    Words x[4];
    KVX_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = as_codes<kFlips>(load<Words>(rows[i] + at + done));
    zip_four<int8_t, int16_t>(x);
    KVX_UNROLL
    for (int i = 0; i < 4; ++i) store(to + done + i * kStagedWords, x[i]);
  }
}

template <bool kFlips, Packing kPacking>
void stage_values(const std::byte* const* tile, SlabOffsets offsets, int32_t* slabs,
                  TilePrefetch& prefetch) {
  constexpr int kRowWords = kSlabWords<kPacking> / kSlab;
  for (int token = 0; token < kSlab; token += kStagedWords) {
    const std::byte* rows[kStagedWords];
    KVX_UNROLL
    for (int i = 0; i < kStagedWords; ++i) rows[i] = tile[token + i];
    int32_t* to = slabs + token * kRowWords;
    for (int slab = 0; slab < offsets.slabs; ++slab, to += kSlabWords<kPacking>) {
      prefetch.fetch<1>();
      if constexpr (kPacking == Packing::kNibbles) {
        stage_nibble_steps(rows, offsets.of(slab), to);
      } else {
        KVX_UNROLL
        for (int i = 0; i < kStagedWords; i += 4) {
          stage_byte_step<kFlips>(rows + i, offsets.of(slab), to + i * kRowWords);
        }
      }
    }
  }
}

}  // namespace kvx::KVX_ISA
