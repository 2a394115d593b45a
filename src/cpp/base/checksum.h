// The checksum of stored bytes, which is XXH64. It is written here since no package on PyPI ships
// xxhash.h, and `pip install .` must need nothing else.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace kvx {

static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");

// The value depends only on the seed and the bytes, not on how `add` gets them cut into pieces.
class Checksum {
 public:
  explicit Checksum(uint64_t seed = 0);
  Checksum& add(const void* data, size_t bytes);
  uint64_t value() const;

 private:
  static constexpr size_t kStripe = 32;
  void add_stripes(const std::byte* data, size_t count);

  std::array<uint64_t, 4> lanes_;
  std::byte pending_[kStripe];  // the start of an unfinished stripe
  uint64_t total_bytes_ = 0;
};

}  // namespace kvx
