// Conversions between float32 and float16. They have no branches, so that loops over them
// vectorize.
#pragma once

#include <bit>
#include <cstdint>

namespace kvx::ort {

// Returns `yes` or `no` by masking, as compilers turn ?: around float arithmetic into a branch.
inline uint32_t select_bits(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0 - uint32_t{condition};
  return (yes & mask) | (no & ~mask);
}

// Adding this to a float16's shifted bits moves its exponent to float32's bias.
inline constexpr uint32_t kExponentShift = (127 - 15) << 23;
// From 0.5 to 1, a float32's last place is worth 2^-24, as a subnormal float16's is.
inline constexpr uint32_t kOneHalfBits = std::bit_cast<uint32_t>(0.5f);

inline float half_to_float(uint16_t half) {
  const uint32_t sign = (half & 0x8000u) << 16;
  const int32_t magnitude = half & 0x7fff;
  const uint32_t normal = (magnitude << 13) + kExponentShift;
  const uint32_t not_finite = normal + kExponentShift;
  const float subnormal = std::bit_cast<float>(kOneHalfBits + magnitude) - 0.5f;
  uint32_t bits = select_bits(magnitude < 0x0400, std::bit_cast<uint32_t>(subnormal), normal);
  bits = select_bits(magnitude >= 0x7c00, not_finite, bits);
  return std::bit_cast<float>(sign | bits);
}

// Rounds to the nearest float16, and ties to the even one.
inline uint16_t float_to_half(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const int32_t magnitude = std::bit_cast<int32_t>(value) & 0x7fffffff;
  const uint32_t is_odd = (magnitude >> 13) & 1;
  const uint32_t normal = (magnitude - kExponentShift + 0xfff + is_odd) >> 13;
  const float rounded = std::bit_cast<float>(magnitude) + 0.5f;
  const uint32_t subnormal = std::bit_cast<uint32_t>(rounded) - kOneHalfBits;
  uint32_t bits = select_bits(magnitude < std::bit_cast<int32_t>(0x1p-14f), subnormal, normal);
  bits = select_bits(magnitude >= std::bit_cast<int32_t>(0x1p16f), 0x7c00, bits);
  bits = select_bits(magnitude > 0x7f800000, 0x7e00, bits);
  return static_cast<uint16_t>(sign | bits);
}

}  // namespace kvx::ort
