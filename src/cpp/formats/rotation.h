// The orthonormal Walsh-Hadamard transform, which spreads outlier channels over a row.
#pragma once

namespace kvx::KVX_ISA {

template <int Distance = 1>
KVX_INLINE Floats rotate_lanes(Floats x, int size) {
  if constexpr (Distance < kLanes) {
    if (Distance >= size) return x;
    const Floats other = shuffle<Blend<0, Distance>>(x, x);
    return rotate_lanes<2 * Distance>(shuffle<Blend<Distance, 0>>(x + other, other - x), size);
  } else {
    return x;
  }
}

// Rotates each run of `size` values, the largest power of two that divides `dim`. The row is padded
// to whole vectors. Doing it twice gives the row back. The result is the same on every CPU.
inline void rotate_row(float* row, int dim) {
  const int size = dim & -dim;
  const float norm = 1 / std::sqrt(static_cast<float>(size));
  // Finite values stay finite, also when they are rotated back.
  const float limit = FLT_MAX / 2 * norm;
  for (int i = 0; i < dim; i += kLanes) {
    store(row + i, rotate_lanes(saturate(load(row + i), limit) * norm, size));
  }
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int start = 0; start < dim; start += 2 * distance) {
      for (float* at = row + start; at < row + start + distance; at += kLanes) {
        const Floats a = load(at), b = load(at + distance);
        store(at, a + b);
        store(at + distance, a - b);
      }
    }
  }
}

}  // namespace kvx::KVX_ISA
