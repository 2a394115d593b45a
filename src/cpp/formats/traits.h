// The terms in which a format describes its rows. This header is portable: see base/portable.h.
#pragma once

#include "base/portable.h"

namespace kvx {

// A kvx::DType as GPU kernels name it: the type of a tensor's elements, or of a format's codes.
// kAbsent marks a tensor that was not given.
enum Element : int32_t { kF32, kF16, kBF16, kF64, kE4M3, kI8, kU8, kBoolean, kAbsent };

KVX_CONSTEXPR int element_bytes(int element) {
  if (element == kF64) return 8;
  if (element == kF32) return 4;
  return element == kF16 || element == kBF16 ? 2 : 1;
}

// A row is stored in groups of this many values.
KVX_CONSTANT int kGroupValues = 32;

// What a format does with a row that is no whole number of groups.
enum class RowShape : uint8_t {
  kAnySize,      // Each value has its own bytes, so the last group is simply shorter.
  kWholeGroups,  // Such a row is refused.
  kGroupsOrOne,  // The whole row is one group: a header, and codes padded to a multiple of 4.
  kCohorts,      // Rows are padded, and their bytes lie among their neighbours': see cohorts.h.
};

// Where the factor that multiplies a whole row comes from, unless the user gives static scales.
enum class Scaling : uint8_t {
  kNone,      // There is no such factor, and static scales are refused.
  kOne,       // It is a static scale of 1.
  kPerToken,  // It is in a plane of float32 scales.
};

KVX_CONSTEXPR bool is_one_group(RowShape shape, int dim) {
  return shape == RowShape::kGroupsOrOne && dim % kGroupValues != 0;
}

KVX_CONSTEXPR int bytes_of_row(RowShape shape, int group_bytes, int header_bytes, int dim) {
  if (!is_one_group(shape, dim)) return dim * group_bytes / kGroupValues;
  const int codes = (dim + 3) / 4 * 4;
  return header_bytes + codes * (group_bytes - header_bytes) / kGroupValues;
}

}  // namespace kvx
