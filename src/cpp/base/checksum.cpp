#include "base/checksum.h"

#include <algorithm>

#include "base/numbers.h"

namespace kvx {
namespace {

// The constants and the steps are those of the XXH64 specification.
constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5;

uint64_t absorb(uint64_t lane, uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

}  // namespace

Checksum::Checksum(uint64_t seed)
    : lanes_{seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1} {}

void Checksum::add_stripes(const std::byte* data, size_t count) {
  constexpr uintptr_t kPrefetchDistance = 1024;
  // Local copies stay in registers, whereas `data` might alias the member.
  auto [a, b, c, d] = lanes_;
  for (size_t i = 0; i < count; ++i) {
    const std::byte* const stripe = data + i * kStripe;
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(stripe) + kPrefetchDistance;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
    a = absorb(a, load_unaligned<uint64_t>(stripe));
    b = absorb(b, load_unaligned<uint64_t>(stripe + 8));
    c = absorb(c, load_unaligned<uint64_t>(stripe + 16));
    d = absorb(d, load_unaligned<uint64_t>(stripe + 24));
  }
  lanes_ = {a, b, c, d};
}

Checksum& Checksum::add(const void* data, size_t bytes) {
  const auto* at = static_cast<const std::byte*>(data);
  const size_t pending_bytes = total_bytes_ % kStripe;
  total_bytes_ += bytes;
  if (pending_bytes > 0) {
    const size_t taken = std::min(bytes, kStripe - pending_bytes);
    std::copy_n(at, taken, pending_ + pending_bytes);
    if (pending_bytes + taken == kStripe) add_stripes(pending_, 1);
    at += taken;
    bytes -= taken;
  }
  const size_t stripes = bytes / kStripe;
  add_stripes(at, stripes);
  std::copy(at + stripes * kStripe, at + bytes, pending_);
  return *this;
}

uint64_t Checksum::value() const {
  // Before the first stripe, the third lane is still the seed.
  uint64_t sum = lanes_[2] + kPrime5;
  if (total_bytes_ >= kStripe) {
    sum = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) +
          std::rotl(lanes_[3], 18);
    for (const uint64_t lane : lanes_) sum = (sum ^ absorb(0, lane)) * kPrime1 + kPrime4;
  }
  sum += total_bytes_;

  const std::byte* at = pending_;
  const std::byte* const end = pending_ + total_bytes_ % kStripe;
  for (; end - at >= 8; at += 8) {
    sum = std::rotl(sum ^ absorb(0, load_unaligned<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  }
  for (; end - at >= 4; at += 4) {
    sum = std::rotl(sum ^ (load_unaligned<uint32_t>(at) * kPrime1), 23) * kPrime2 + kPrime3;
  }
  for (; at < end; ++at) {
    sum = std::rotl(sum ^ (load_unaligned<uint8_t>(at) * kPrime5), 11) * kPrime1;
  }

  sum = (sum ^ (sum >> 33)) * kPrime2;
  sum = (sum ^ (sum >> 29)) * kPrime3;
  return sum ^ (sum >> 32);
}

}  // namespace kvx
