#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace kvx {

static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");

// XXH64, of bytes that may come in pieces.
class Checksum {
 public:
  explicit Checksum(uint64_t seed = 0);
  Checksum& add(const void* data, size_t bytes);
  uint64_t value() const;

 private:
  static constexpr size_t kStripe = 32;
  void add_stripes(const std::byte* data, size_t count);

  uint64_t lanes_[4];
  std::byte pending_[kStripe];
  uint64_t total_ = 0;
};

}  // namespace kvx
