#include "base/checksum.h"

#include <algorithm>
#include <cstring>

namespace kvx {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F,
                   kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63,
                   kPrime5 = 0x27D4EB2F165667C5;

template <class Word>
uint64_t load(const std::byte* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

uint64_t absorb(uint64_t lane, uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

}  // namespace

Checksum::Checksum(uint64_t seed)
    : lanes_{seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1} {}

void Checksum::add_stripes(const std::byte* data, size_t count) {
  auto [a, b, c, d] = lanes_;
  for (; count > 0; --count, data += kStripe) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + 1024));
    a = absorb(a, load<uint64_t>(data));
    b = absorb(b, load<uint64_t>(data + 8));
    c = absorb(c, load<uint64_t>(data + 16));
    d = absorb(d, load<uint64_t>(data + 24));
  }
  const uint64_t lanes[] = {a, b, c, d};
  std::ranges::copy(lanes, lanes_);
}

Checksum& Checksum::add(const void* data, size_t bytes) {
  const auto* at = static_cast<const std::byte*>(data);
  const size_t held = total_ % kStripe, filling = held ? std::min(bytes, kStripe - held) : 0;
  total_ += bytes;
  std::copy_n(at, filling, pending_ + held);
  if (held + filling == kStripe) add_stripes(pending_, 1);
  at += filling;
  bytes -= filling;
  add_stripes(at, bytes / kStripe);
  std::copy(at + bytes / kStripe * kStripe, at + bytes, pending_);
  return *this;
}

uint64_t Checksum::value() const {
  uint64_t sum = lanes_[2] + kPrime5;  // still the seed, before the first stripe
  if (total_ >= kStripe) {
    sum = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) +
          std::rotl(lanes_[3], 18);
    for (const uint64_t lane : lanes_) sum = (sum ^ absorb(0, lane)) * kPrime1 + kPrime4;
  }
  sum += total_;
  const std::byte *at = pending_, *const end = pending_ + total_ % kStripe;
  for (; end - at >= 8; at += 8) {
    sum = std::rotl(sum ^ absorb(0, load<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  }
  for (; end - at >= 4; at += 4) {
    sum = std::rotl(sum ^ load<uint32_t>(at) * kPrime1, 23) * kPrime2 + kPrime3;
  }
  for (; at < end; ++at) sum = std::rotl(sum ^ load<uint8_t>(at) * kPrime5, 11) * kPrime1;
  sum = (sum ^ sum >> 33) * kPrime2;
  sum = (sum ^ sum >> 29) * kPrime3;
  return sum ^ sum >> 32;
}

}  // namespace kvx
