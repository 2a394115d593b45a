// A warp's two matrix products, straight from the codes in shared memory.
//
// The tensor cores keep 11 bits of each factor. So a query or a weight is multiplied as those bits
// plus the rest, and so is a key or a value of a format that has more. That leaves 21 bits.
//
// Query rows come in *bands* of 8, and tokens in *tiles* of 8. The lane 4 * g + t holds, for row g
// of each band, the tokens 2t and 2t + 1 of each tile. That is how scores leave the first product
// and how weights enter the second, so nothing is shuffled. The order within a sum is free, so each
// lane takes 8 neighbouring values of a token in one load.
#pragma once

#include "cuda/kernels/loads.cuh"

namespace kvx::cuda {

// The bits of a number that the tensor cores keep, and the rest of it.
KVX_INLINE float high_part(float x) { return as_float(as_bits(x) & 0xffffe000u); }
KVX_INLINE float low_part(float x) { return x - high_part(x); }

template <class Loads>
KVX_INLINE float high_part_of(float x) {
  return kHasLowPart<Loads> ? high_part(x) : x;
}

// Adds the first `count` values of the piece times those of the queries. The matrix's upper rows
// are the queries and its lower ones their low parts, so a score is products[i] + products[i + 2].
template <class Loads, int Bands, int Tiles>
KVX_INLINE void add_key_products(const Piece& piece, const float* queries, int stride, int count,
                                 float (&products)[Bands][Tiles][4]) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  KVX_NO_UNROLL
  for (int first = 0; first < count; first += 32) {
    const int i = first + 8 * t;
    float q[Bands][8];
    KVX_UNROLL
    for (int band = 0; band < Bands; ++band) {
      decode_eight(Float32{}, {reinterpret_cast<const uint8_t*>(queries), 4 * stride, nullptr},
                   8 * band + g, i, q[band]);
    }
    KVX_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      float x[8];
      decode_eight(Loads{}, piece, 8 * tile + g, i, x);
      if (first + 32 > count) {
        KVX_UNROLL
        for (int j = 0; j < 8; ++j) x[j] = i + j < count ? x[j] : 0.0f;
      }
      KVX_UNROLL
      for (int j = 0; j < 8; j += 2) {
        KVX_UNROLL
        for (int band = 0; band < Bands; ++band) {
          const float* const query = q[band];
          const float a[4] = {high_part(query[j]), low_part(query[j]), high_part(query[j + 1]),
                              low_part(query[j + 1])};
          multiply_add(products[band][tile], a, high_part_of<Loads>(x[j]),
                       high_part_of<Loads>(x[j + 1]));
          if constexpr (kHasLowPart<Loads>) {
            multiply_add(products[band][tile], a, low_part(x[j]), low_part(x[j + 1]));
          }
        }
      }
    }
  }
}

// Adds the weighted values [first, first + 64) of the piece. sums[j][c] is the value
// first + 8g + 2j + c / 2 of row 2t + c % 2. Those past the row's end may be anything.
template <class Loads, int Bands, int Tiles>
KVX_INLINE void add_value_products(const Piece& piece, int first,
                                   const float (&weights)[Bands][Tiles][2],
                                   float (&sums)[Bands][4][4]) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  KVX_UNROLL
  for (int tile = 0; tile < Tiles; ++tile) {
    float x[8];
    float y[8];
    decode_eight(Loads{}, piece, 8 * tile + 2 * t, first + 8 * g, x);
    decode_eight(Loads{}, piece, 8 * tile + 2 * t + 1, first + 8 * g, y);
    KVX_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float whole[4] = {x[2 * j], x[2 * j + 1], y[2 * j], y[2 * j + 1]};
      float a[4];
      float low[4];
      KVX_UNROLL
      for (int i = 0; i < 4; ++i) {
        a[i] = high_part_of<Loads>(whole[i]);
        low[i] = low_part(whole[i]);
      }
      KVX_UNROLL
      for (int band = 0; band < Bands; ++band) {
        const float* const weight = weights[band][tile];
        multiply_add(sums[band][j], a, high_part(weight[0]), high_part(weight[1]));
        multiply_add(sums[band][j], a, low_part(weight[0]), low_part(weight[1]));
        if constexpr (kHasLowPart<Loads>) {
          multiply_add(sums[band][j], low, high_part(weight[0]), high_part(weight[1]));
        }
      }
    }
  }
}

}  // namespace kvx::cuda
