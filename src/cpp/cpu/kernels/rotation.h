// The orthonormal Walsh-Hadamard transform, which spreads outlier channels over a row.
#pragma once

#include "cpu/kernels/math.h"

namespace kvx::KVX_ISA {

// The steps of the transform that pair lanes of one vector.
template <int Distance = 1>
KVX_INLINE Floats rotate_lanes(Floats x, int size) {
  if constexpr (Distance < kLanes) {
    if (Distance >= size) return x;
    const Floats signs = shuffle<Blend<Distance, 0>>(splat(1), splat(-1));
    return rotate_lanes<2 * Distance>(mul_add(x, signs, shuffle<Blend<0, Distance>>(x, x)), size);
  } else {
    return x;
  }
}

// Two steps of the transform at once, on vectors that belong `distance` apart.
KVX_INLINE void store_rotated(float* at, int distance, Floats a, Floats b, Floats c, Floats d) {
  store(at, (a + b) + (c + d));
  store(at + distance, (a - b) + (c - d));
  store(at + 2 * distance, (a + b) - (c + d));
  store(at + 3 * distance, (a - b) - (c - d));
}

// Rotates each run of `size` values, the largest power of two that divides `dim`. The row is padded
// to whole vectors. Doing it twice gives the row back. But for the signs of NaNs, the result is the
// same on every CPU.
inline void rotate_row(float* row, int dim) {
  const int size = dim & -dim;
  const float norm = 1 / std::sqrt(static_cast<float>(size));
  // With this limit, finite values stay finite, also when they are rotated back.
  const float limit = FLT_MAX / 2 * norm;
  int distance = kLanes;
  if (size >= 4 * kLanes) {
    for (float* at = row; at < row + dim; at += 4 * kLanes) {
      Floats x[4];
      KVX_UNROLL
      for (int i = 0; i < 4; ++i) {
        x[i] = rotate_lanes(saturate(load(at + i * kLanes), limit) * norm, kLanes);
      }
      store_rotated(at, kLanes, x[0], x[1], x[2], x[3]);
    }
    distance *= 4;
  } else {
    for (int i = 0; i < dim; i += kLanes) {
      store(row + i, rotate_lanes(saturate(load(row + i), limit) * norm, size));
    }
  }
  // The steps between vectors go two at a time, and then one may be left.
  for (; 2 * distance < size; distance *= 4) {
    for (int start = 0; start < dim; start += 4 * distance) {
      for (float* at = row + start; at < row + start + distance; at += kLanes) {
        store_rotated(at, distance, load(at), load(at + distance), load(at + 2 * distance),
                      load(at + 3 * distance));
      }
    }
  }
  for (int start = 0; distance < size && start < dim; start += 2 * distance) {
    for (float* at = row + start; at < row + start + distance; at += kLanes) {
      const Floats a = load(at);
      const Floats b = load(at + distance);
      store(at, a + b);
      store(at + distance, a - b);
    }
  }
}

}  // namespace kvx::KVX_ISA
