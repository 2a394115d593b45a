// Reads single elements of tensors in host memory.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kvx/tensor.h"

namespace kvx {

template <class T>
T load_unaligned(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

inline float load_float16(const std::byte* at) {
  constexpr uint32_t kLeastNormal = 0x400;
  constexpr uint32_t kInfinity = 0x7c00;
  const uint32_t bits = load_unaligned<uint16_t>(at);
  const uint32_t magnitude = bits & 0x7fff;
  // The exponent's bias grows from 15 to 127, but that of infinity and NaN goes from 31 to 255.
  const uint32_t exponent_shift = magnitude >= kInfinity ? 255 - 31 : 127 - 15;
  const float normal = std::bit_cast<float>((magnitude << 13) + (exponent_shift << 23));
  const float value = magnitude < kLeastNormal ? magnitude * 0x1p-24f : normal;
  return (bits & 0x8000) ? -value : value;
}

inline float load_bfloat16(const std::byte* at) {
  return std::bit_cast<float>(uint32_t{load_unaligned<uint16_t>(at)} << 16);
}

// Calls `use` with a function that reads one element of that type, so that a loop in `use` is
// compiled once for each type. A bool reads as the term that a mask adds to a score: 0 or -inf.
template <class Use>
auto with_number_reader(DType dtype, const Use& use) {
  using At = const std::byte*;
  if (dtype == kBool) return use([](At at) { return *at != std::byte{0} ? 0.0f : -INFINITY; });
  if (dtype == kFloat32) return use([](At at) { return load_unaligned<float>(at); });
  if (dtype == kFloat16) return use([](At at) { return load_float16(at); });
  if (dtype == kBFloat16) return use([](At at) { return load_bfloat16(at); });
  return use([](At at) { return static_cast<float>(load_unaligned<double>(at)); });
}

// Reads one element of a bool, float16, bfloat16, float32 or float64 tensor.
inline float load_number(const std::byte* at, DType dtype) {
  return with_number_reader(dtype, [at](auto read) { return read(at); });
}

// Reads one element of an int32 or int64 tensor.
inline int64_t load_integer(const std::byte* at, DType dtype) {
  if (dtype == kInt64) return load_unaligned<int64_t>(at);
  return load_unaligned<int32_t>(at);
}

}  // namespace kvx
