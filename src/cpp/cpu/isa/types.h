// The vector types, of KVX_LANES lanes. Their operators are the compiler's.
#pragma once

#include "formats/lanes.h"

namespace kvx::KVX_ISA {

// Floats, Ints, Bits, Halves and Bytes come from formats/lanes.h.
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));  // twice as many lanes
using Octets = int8_t __attribute__((vector_size(16)));

// Unlike memcpy, this keeps a vector's type, and so keeps it in its kind of register.
template <class Vector>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  Vector vector;
};

template <class Vector = Floats>
KVX_INLINE Vector load(const void* at) {
  return static_cast<const Unaligned<Vector>*>(at)->vector;
}

template <class Vector>
KVX_INLINE void store(void* at, Vector vector) {
  static_cast<Unaligned<Vector>*>(at)->vector = vector;
}

// Keeps a vector in a register, and the instruction that makes it in its place. Without this, x86
// compilers would rather load a value for each use, or reorder a sum until its terms spill.
template <class Vector>
KVX_INLINE Vector in_register(Vector vector) {
#ifdef KVX_VECTOR_REGISTER
  asm("" : KVX_VECTOR_REGISTER(vector));
#endif
  return vector;
}

// Adds four products of bytes to each lane. Only a CPU that has it defines it.
Ints octet_dot_add(Octets a, Octets b, Ints sums);

KVX_INLINE Floats splat(float value) { return value - Floats{}; }
KVX_INLINE Bits as_bits(Floats values) { return (Bits)values; }
KVX_INLINE Ints as_ints(Floats values) { return (Ints)values; }
KVX_INLINE Floats from_bits(Ints bits) { return (Floats)bits; }
KVX_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
KVX_INLINE Halves to_halves(Bits values) { return __builtin_convertvector(values, Halves); }
KVX_INLINE Bytes to_bytes(Ints values) { return __builtin_convertvector(values, Bytes); }

}  // namespace kvx::KVX_ISA
