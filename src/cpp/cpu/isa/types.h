// The vector types, of KVX_LANES lanes. Their operators are the compiler's.
#pragma once

namespace kvx::KVX_ISA {

inline constexpr int kLanes = KVX_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));  // twice as many lanes
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// Neither needs alignment.
template <class Vector = Floats>
KVX_INLINE Vector load(const void* at) {
  Vector vector;
  __builtin_memcpy(&vector, at, sizeof vector);
  return vector;
}

template <class Vector>
KVX_INLINE void store(void* at, Vector vector) {
  __builtin_memcpy(at, &vector, sizeof vector);
}

KVX_INLINE Floats splat(float value) { return value - Floats{}; }
KVX_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

}  // namespace kvx::KVX_ISA
