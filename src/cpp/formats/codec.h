// What a format must provide. It is one struct, in a portable header (see base/portable.h), and
// list.h names it. All back ends compile that struct, so they store the same bytes. Every member is
// required:
//
//   KVX_FORMAT_NAMES(name, aliases)  what users call it; spaces separate the aliases
//   kCodeType          the Element as which `buffers` shows a row's bytes; kU8 for packed codes
//   kRowShape          see RowShape
//   kGroupBytes        the size of a group of kGroupValues values, at most 120 (128 for kAnySize)
//   kHeaderBytes       how many of those bytes come before the codes
//   kScaling           see Scaling
//   kGreatestCode      for Scaling::kPerToken, the code of a row's greatest magnitude, and else 0
//   kRotates           whether rows without static scales are rotated by default
//   kKeepsExactTokens  whether a layer in this format has exact tokens by default
//   decode(group, i)   returns value `i` of the group whose bytes start at `group`
//   encode(group)      stores one group
//
// Rotation and the row's scale are applied outside of decode and encode.
//
// decode may assume that `group` is aligned to 4 bytes, 2 or 1, whichever first divides
// kGroupBytes. It must accept any bytes, since kernels also decode unused memory and then drop it.
//
// encode is written in the arithmetic of lanes.h, and all lanes must take the same branches. Each
// back end passes its own type of `group`, which has:
//
//   count                 how many values it has: kGroupValues, unless RowShape says otherwise
//   values(first)         value `first + l` in lane l. If `first` is a multiple of kLanes, lanes
//                         past `count` hold 0. If not, lanes past value 31 hold anything
//   lane_numbers()        l in lane l, as a float
//   greatest_magnitude()  that of all its values, or NaN if one is NaN, in every lane
//   fold_max(x)           the greatest lane of `x`, which has no NaN, in every lane
//   fold_sum(x)           the sum of the lanes of the Ints `x`, in every lane
//   any(comparison)       whether the comparison holds in some lane
//   evens(a, b)           the even lanes of the Ints `a`, and then those of `b`
//   odds(a, b)            the same for the odd lanes
//   store(at, x, lanes)   writes the first `lanes` lanes of `x`, at most all, from the group's byte
//                         `at` on. `x` is Floats, Halves or Bytes, and `at` is aligned for a lane
//   scatter(cohorts, member, first, x)
//                         writes the Bytes `x` where Cohorts::code_at puts the channels from
//                         `first` on. It takes at most 16 lanes
//
// Both functions see one group of one row, and nothing else: not the token's neighbours, and no
// data of its block. So the cache may move a row's bytes to any slot. The exception is kv4, with
// RowShape::kCohorts. It decodes and encodes whole rows, with their centres, and each back end has
// code of its own to store and move them.
//
// A back end may add tuned loads for a format, which take their offsets from the struct: see
// cpu/kernels/loads.h, cuda/kernels/loads.cuh and metal/shaders/loads.metal. They are optional,
// except for RowShape::kGroupsOrOne on CUDA.
#pragma once

#include "formats/lanes.h"
#include "formats/traits.h"

#ifdef __METAL_VERSION__
#define KVX_FORMAT_NAMES(name, aliases)
#else
#define KVX_FORMAT_NAMES(name, aliases) \
  static constexpr char kName[] = name; \
  static constexpr char kAliases[] = aliases;
#endif

namespace KVX_CODEC_NAMESPACE {

template <class Codec>
KVX_CONSTEXPR int row_bytes(int dim) {
  return bytes_of_row(Codec::kRowShape, Codec::kGroupBytes, Codec::kHeaderBytes, dim);
}

// Value `i` of a row of `dim` values, without the row's scale.
template <class Codec>
KVX_INLINE float decode_value(KVX_GLOBAL const uint8_t* row, int dim, int i) {
  if (is_one_group(Codec::kRowShape, dim)) return Codec::decode(row, i);
  return Codec::decode(row + i / kGroupValues * Codec::kGroupBytes, i % kGroupValues);
}

// The scale of a row with the given greatest magnitude. Without the cap, the greatest code times
// the rounded scale could overflow.
KVX_INLINE Floats token_scale(Floats greatest, float greatest_code) {
  return saturate(greatest, FLT_MAX * 0.999f) / greatest_code;
}

KVX_INLINE Floats within_float16(Floats x) { return saturate(x, 65504.0f); }

KVX_INLINE float load_float16(KVX_GLOBAL const uint8_t* at) {
  return half_as_float(load_uint16(at));
}

}  // namespace KVX_CODEC_NAMESPACE
