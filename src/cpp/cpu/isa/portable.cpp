// The kernels on the compiler's generic vectors, for any CPU. An instruction set supplies these
// same few constants and functions, and gets all the kernels.
#include "cpu/isa/prelude.h"

// Every 64-bit Arm has NEON, so there these run only on request, and size counts more than speed.
#if defined(__aarch64__)
#undef KVX_UNROLL
#define KVX_UNROLL
#undef KVX_INLINE
#define KVX_INLINE inline
#endif

#define KVX_ISA portable
#define KVX_LANES 4
#include "cpu/isa/types.h"

namespace kvx::portable {

// The vectors of sums that the decode kernel keeps in registers.
inline constexpr int kAccumulators = 8;
// The prefill kernel's sums in registers are this many vectors of rows, by this many tokens or
// channels.
inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelDepth = 4;
// Whether dot_add is faster than converting to floats.
inline constexpr bool kIntegerDots = false;
// Whether dot_add is also faster than mul_add on floats that need no converting, and gives each
// lane its own two products.
inline constexpr bool kIntegerPanels = false;

// a * b + c, which may be fused.
KVX_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
// The greater value, and `b` where `a` is NaN.
KVX_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
// Whether a comparison holds in any lane.
KVX_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// One signed byte for each lane of the result.
KVX_INLINE Ints load_int8(const std::byte* at) {
  const auto byte = [at](int i) { return static_cast<int8_t>(at[i]); };
  return Ints{byte(0), byte(1), byte(2), byte(3)};
}
KVX_INLINE Shorts load_int8_as_shorts(const std::byte* at) {
  using Signed = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Signed>(at), Shorts);
}
KVX_INLINE Ints load_uint8(const std::byte* at) { return load_int8(at) & 255; }
// Lists the low halves of 16 bytes and then their high halves, and returns the part-th vector of
// that.
Shorts load_nibbles(const std::byte* at, int part);  // not needed without kIntegerDots
// The lanes of `table` that the low 4 bits of each index name. Needed only with 16 lanes, where it
// replaces load_nibbles.
Floats look_up(Floats table, Ints indices);
KVX_INLINE Bits widen(Halves values) { return __builtin_convertvector(values, Bits); }

KVX_INLINE Floats from_float16(Halves halves) {
  const Ints bits = (Ints)widen(halves);
  const Ints magnitude = bits & 0x7fff;
  const Ints rebiased = (magnitude << 13) + (112 << 23);
  const Ints normal = rebiased + ((magnitude >= 0x7c00) & (112 << 23));
  const Ints value = magnitude < 0x400 ? (Ints)(to_floats(magnitude) * 0x1p-24f) : normal;
  return (Floats)((Bits)value | (Bits)(bits & 0x8000) << 16);
}

// Ties go to even. Finite values must be in range.
KVX_INLINE Halves to_float16(Floats values) {
  const Bits magnitude = (Bits)values & 0x7fffffff;
  const Bits normal = (magnitude + 0xfff + (magnitude >> 13 & 1) - (112 << 23)) >> 13;
  // Adding 0.5 leaves the multiples of 2^-24 in the low bits.
  const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - (Bits)splat(0.5f);
  Bits bits = magnitude < (113u << 23) ? subnormal : normal;
  const Bits infinity_or_nan = ((Bits)(magnitude > 0x7f800000) & 0x200) | 0x7c00;
  bits = magnitude >= 0x7f800000 ? infinity_or_nan : bits;
  return __builtin_convertvector(bits | ((Bits)values >> 16 & 0x8000), Halves);
}

// Adds each product of two shorts to some lane of `sums`, two products a lane.
Ints dot_add(Shorts a, Shorts b, Ints sums);  // not needed without kIntegerDots

// Rounds to the nearest integer, and gives anything past 2^22.
KVX_INLINE Ints nearest(Floats x) { return (Ints)((Bits)(x + 0x1.8p23f) - (Bits)splat(0x1.8p23f)); }

}  // namespace kvx::portable

#include "cpu/kernels/all.h"

namespace kvx::portable {

// kernels/integer/products.h says what this is.
struct ByteProducts : WordProducts<ByteProducts> {
  static constexpr int kGreatestFactor = INT8_MAX;
  static constexpr bool kHasUnsignedFactors = false;
  static constexpr bool kFlipsCodes = false;
  static constexpr bool kPadsRows = true;

  KVX_INLINE static Shorts evens(Ints bytes) { return (Shorts)((Bits)bytes << 8) >> 8; }
  KVX_INLINE static Ints dot(Ints sums, Ints codes, Ints factors) {
    // Unsigned, as the factors of a NaN are anything, and their products may wrap around.
    using Pairs = uint16_t __attribute__((vector_size(sizeof(Shorts))));
    const Pairs odd = (Pairs)((Shorts)codes >> 8) * (Pairs)((Shorts)factors >> 8);
    const auto pairs = (Ints)((Pairs)evens(codes) * (Pairs)evens(factors) + odd);
    return sums + ((Ints)((Bits)pairs << 16) >> 16) + (pairs >> 16);
  }
};

inline constexpr Variant kVariant{kIntegerLoops<ByteProducts, ByteProducts, ByteProducts, false>,
                                  tile_codec<false>};

}  // namespace kvx::portable

namespace kvx::cpu {
extern const Kernels portable_kernels = portable::make_kernels<portable::kVariant>("portable");
}
