// VPDPBUSD, written out lane by lane from Intel's definition, for CPUs that lack it.
#pragma once

namespace kvx::KVX_ISA {

struct SoftwareVnni {
  [[gnu::noinline]] static Ints add(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    const auto left = std::bit_cast<std::array<uint8_t, sizeof(Ints)>>(unsigned_bytes);
    const auto right = std::bit_cast<std::array<int8_t, sizeof(Ints)>>(signed_bytes);
    Bits result = (Bits)sums;
    for (int i = 0; i < 4 * kLanes; ++i) result[i / 4] += left[i] * right[i];
    return (Ints)result;
  }
};

}  // namespace kvx::KVX_ISA
