// What the core knows about each format. The arithmetic is in the codecs beside this file.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "kvx/options.h"

namespace kvx {

// Where the factor that multiplies a whole row comes from, unless the user gives static scales.
enum class Scaling : uint8_t {
  kNone,      // there is none, and static scales are refused
  kOne,       // a static scale of 1
  kPerToken,  // a plane of float32 scales
};

struct FormatInfo {
  Format format;
  std::string_view name;
  std::string_view aliases;  // each between spaces
  DType code_type;           // how `buffers` shows the codes
  int block_values;          // a row is a whole number of these blocks
  int block_bytes;
  Scaling scaling;
  // If not 0, a row of any other size is one block: this header, and 4-bit codes in fours.
  int row_header_bytes = 0;

  constexpr int64_t row_bytes(int64_t dim) const {
    if (row_header_bytes && dim % block_values != 0) return row_header_bytes + (dim + 3) / 4 * 2;
    return dim / block_values * block_bytes;
  }
};

inline constexpr FormatInfo kFormats[] = {
    {Format::kFloat32, "float32", " f32 fp32 ", kFloat32, 1, 4, Scaling::kNone},
    {Format::kFloat16, "float16", " f16 fp16 half ", kFloat16, 1, 2, Scaling::kNone},
    {Format::kBFloat16, "bfloat16", " bf16 ", kBFloat16, 1, 2, Scaling::kNone},
    {Format::kInt8, "int8", " i8 ", kInt8, 1, 1, Scaling::kPerToken},
    {Format::kFp8, "fp8", " e4m3 fp8_e4m3 float8_e4m3fn ", kFloat8, 1, 1, Scaling::kOne},
    {Format::kQ8_0, "q8_0", "", kUInt8, 32, 34, Scaling::kNone},
    {Format::kQ4_0, "q4_0", "", kUInt8, 32, 18, Scaling::kNone},
    {Format::kInt4, "int4", " i4 ", kUInt8, 32, 20, Scaling::kNone, 4},
};

constexpr const FormatInfo& info(Format format) { return kFormats[static_cast<int>(format)]; }

// The format that stores `dtype` as it is. These are the types of K, V, queries and results.
constexpr std::optional<Format> plain_format(DType dtype) {
  if (dtype == kFloat32) return Format::kFloat32;
  if (dtype == kFloat16) return Format::kFloat16;
  if (dtype == kBFloat16) return Format::kBFloat16;
  return std::nullopt;
}

}  // namespace kvx
