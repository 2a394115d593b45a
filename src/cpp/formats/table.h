// What host code knows about each format. The rows come from the structs that list.h names.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "formats/traits.h"
#include "kvx/options.h"

namespace kvx {

// codec.h says what the fields mean.
struct FormatInfo {
  Format format;
  std::string_view codec;  // the name of its struct, for source that is compiled at run time
  std::string_view name;
  std::string_view aliases;
  DType code_type;
  RowShape row_shape;
  int header_bytes;
  int group_bytes;
  Scaling scaling;
  bool rotates;
  bool keeps_exact_tokens;

  constexpr bool is_centred() const { return row_shape == RowShape::kCohorts; }
  constexpr bool takes_size(int64_t dim) const {
    return row_shape != RowShape::kWholeGroups || dim % kGroupValues == 0;
  }
  constexpr int64_t row_bytes(int64_t dim) const {
    return bytes_of_row(row_shape, group_bytes, header_bytes, static_cast<int>(dim));
  }
};

// In the order of kvx::Format.
extern const std::span<const FormatInfo> kFormats;

inline const FormatInfo& info(Format format) { return kFormats[static_cast<int>(format)]; }

// The format that stores `dtype` as it is. These are the types of K, V, queries and results.
constexpr std::optional<Format> plain_format(DType dtype) {
  if (dtype == kFloat32) return Format::kFloat32;
  if (dtype == kFloat16) return Format::kFloat16;
  if (dtype == kBFloat16) return Format::kBFloat16;
  return std::nullopt;
}

// Kernels only copy the elements of any other type, so such a type counts as kU8.
Element element_of(DType dtype);

}  // namespace kvx
