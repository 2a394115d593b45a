// Tuned loads, with which the kernels read a format a vector at a time. They are optional: a format
// that has none is decoded value by value, and all its attention goes through the prefill kernel.
//
// Loads<Codec> has `decode(group, part)`, which gives kLanes codes as floats, from part * kLanes
// on. It may also replace the defaults in LoadsBase. A value is its code times the group's factor,
// kUnit and the row's scale.
#pragma once

#include "cpu/kernels/math.h"
#include "formats/list.h"

namespace kvx::KVX_ISA {

template <class Codec>
struct Loads {};

template <class Codec>
inline constexpr bool kHasLoads = requires { Loads<Codec>::kBytes; };

template <class Codec>
struct LoadsBase {
  static constexpr int kBytes = Codec::kGroupBytes;
  // Whether groups have a `factor(group)`.
  static constexpr bool kHasFactor = false;
  // Whether they also have an `offset(group)`, which is added last. Their parts then hold the even
  // values before the odd ones, and the loads bring their own decode_row.
  static constexpr bool kHasOffset = false;
  // Whether `shorts(group, part)` gives the codes [part * 2 * kLanes, ...) as small integers, and
  // `octets(group, part)` the codes [part * 16, ...).
  static constexpr bool kHasShorts = false;
  // Whether those shorts are the bits of float16 values instead, which `half_dot_add` multiplies.
  static constexpr bool kHasHalves = false;
  // For 4-bit codes: where their 16 bytes start in a group, and the number that code 0 stands for.
  static constexpr int kNibblesAt = 0;
  static constexpr float kLeastCode = 0;
  static constexpr float kUnit = 1;
  // The order in which to decode a group's parts, so that those from the same bytes are neighbours.
  static constexpr int part_in_order(int turn) { return turn; }
};

KVX_INLINE Floats splat_float16(const std::byte* at) {
  return from_float16(load<uint16_t>(at) - Halves{});
}

// The base for groups of small integers with a float16 factor.
template <class Codec, int kFactorAt>
struct FactorLoads : LoadsBase<Codec> {
  static_assert(kFactorAt == 0, "groups.h reads the factor from the first two bytes");
  static constexpr bool kHasFactor = true;
  static constexpr bool kHasShorts = true;

  KVX_INLINE static Floats factor(const std::byte* group) {
    return splat_float16(group + kFactorAt);
  }
};

// The base for groups of 4-bit codes. Their first 16 codes are the low halves of the bytes.
template <class Codec, int kFactorAt>
struct NibbleLoads : FactorLoads<Codec, kFactorAt> {
  static constexpr int kNibblesAt = Codec::kHeaderBytes;
  static constexpr int part_in_order(int turn) { return turn / 2 + turn % 2 * 16 / kLanes; }

  KVX_INLINE static Octets nibbles(const std::byte* group, int part) {
    const auto pairs = load<uint8_t __attribute__((vector_size(16)))>(group + kNibblesAt);
    return (Octets)(part == 0 ? pairs & 15 : pairs >> 4);
  }
};

template <>
struct Loads<Float32> : LoadsBase<Float32> {
  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return load(group + part * sizeof(Floats));
  }
};

template <>
struct Loads<Float16> : LoadsBase<Float16> {
  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return from_float16(load<Halves>(group + part * sizeof(Halves)));
  }
};

template <>
struct Loads<BFloat16> : LoadsBase<BFloat16> {
  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    const std::byte* const at = group + part * sizeof(Halves);
#ifdef KVX_LOADS_BFLOAT16
    return load_bfloat16(at);
#else
    return (Floats)(widen(load<Halves>(at)) << 16);
#endif
  }
};

template <>
struct Loads<Fp8> : LoadsBase<Fp8> {
  static constexpr float kUnit = Fp8::kFloat16Factor;

  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    const Shorts bits = Fp8::float16_bits(load_int8_as_shorts(group + part / 2 * 2 * kLanes));
    return from_float16(load<Halves>(reinterpret_cast<const Halves*>(&bits) + part % 2));
  }
};

// The loads for codes that are signed bytes.
template <class Codec>
struct ByteCodes {
  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    return to_floats(load_int8(group + Codec::kHeaderBytes + part * kLanes));
  }
  KVX_INLINE static Shorts shorts(const std::byte* group, int part) {
    return load_int8_as_shorts(group + Codec::kHeaderBytes + part * 2 * kLanes);
  }
  KVX_INLINE static Octets octets(const std::byte* group, int part) {
    return load<Octets>(group + Codec::kHeaderBytes + part * 16);
  }
};

template <>
struct Loads<Int8> : LoadsBase<Int8>, ByteCodes<Int8> {
  static constexpr bool kHasShorts = true;
};

template <>
struct Loads<Q8_0> : FactorLoads<Q8_0, Q8_0::kFactorAt>, ByteCodes<Q8_0> {};

template <>
struct Loads<Q4_0> : NibbleLoads<Q4_0, Q4_0::kFactorAt> {
  static constexpr int kZero = Q4_0::kZeroCode;
  static constexpr float kLeastCode = -kZero;

  // The bytes are loaded with their signs, and flipping a high half's sign bits subtracts 8.
  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    const Ints pairs = load_int8(group + Q4_0::byte_of(part * kLanes));
    const bool is_low = Q4_0::shift_of(part * kLanes) == 0;
    return is_low ? to_floats(pairs & 15) - float{kZero} : to_floats((pairs >> 4) ^ -kZero);
  }
  KVX_INLINE static Shorts shorts(const std::byte* group, int part) {
    const Shorts pairs = load_int8_as_shorts(group + Q4_0::byte_of(part * 2 * kLanes));
    const bool is_low = Q4_0::shift_of(part * 2 * kLanes) == 0;
    return is_low ? (pairs & 15) - kZero : (pairs >> 4) ^ -kZero;
  }
  KVX_INLINE static Octets octets(const std::byte* group, int part) {
    return nibbles(group, part) - kZero;
  }
};

template <>
struct Loads<Int4> : NibbleLoads<Int4, Int4::kStepAt> {
  static_assert(Int4::kOffsetAt == 2, "groups.h reads the offset from the next two bytes");
  static constexpr bool kHasOffset = true;

  KVX_INLINE static Floats offset(const std::byte* group) {
    return splat_float16(group + Int4::kOffsetAt);
  }
  KVX_INLINE static Floats decode(const std::byte* group, int part) {
    const Ints pairs = load_uint8(group + kNibblesAt + part * kLanes % 16);
    return to_floats(part * kLanes < 16 ? pairs & 15 : pairs >> 4);
  }
  KVX_INLINE static Shorts shorts(const std::byte* group, int part) {
    return load_nibbles(group + kNibblesAt, part);
  }
  KVX_INLINE static Octets octets(const std::byte* group, int part) { return nibbles(group, part); }

  // `values` has room for whole groups.
  static void decode_row(const std::byte* row, int dim, float* values) {
    const bool one_group = is_one_group(Int4::kRowShape, dim);
    for (int done = 0; done < dim; done += kGroupValues) {
      const std::byte* const header = one_group ? row : row + done / kGroupValues * kBytes;
      const std::byte* group = one_group ? row + done / 2 : header;
      std::byte tail[kBytes] = {};
      if (done + kGroupValues > dim) {
        std::memcpy(tail + kNibblesAt, group + kNibblesAt, (dim - done + 1) / 2);
        group = tail;
      }
      const Floats step = factor(header);
      const Floats least = offset(header);
      KVX_UNROLL
      for (int part = 0; part < 16 / kLanes; ++part) {
        const Floats even = decode(group, part) * step + least;
        const Floats odd = decode(group, part + 16 / kLanes) * step + least;
        store(values + done + 2 * part * kLanes, shuffle<Zip<0>>(even, odd));
        store(values + done + (2 * part + 1) * kLanes, shuffle<Zip<1>>(even, odd));
      }
    }
  }
};

}  // namespace kvx::KVX_ISA
