#include "cpu/visibility.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace kvx::cpu {
namespace {

template <class T>
T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

float from_float16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t bias = magnitude >= 0x7c00 ? 224 : 112;
  const float value = magnitude < 0x400 ? magnitude * 0x1p-24f
                                        : std::bit_cast<float>((magnitude << 13) + (bias << 23));
  return bits & 0x8000 ? -value : value;
}

// Calls `use` with a function that reads one element of that type as the term to add to a score.
template <class Use>
auto with_reader(DType dtype, const Use& use) {
  using At = const std::byte*;
  if (dtype == kBool) return use([](At at) { return *at != std::byte{0} ? 0.0f : -INFINITY; });
  if (dtype == kFloat32) return use([](At at) { return load<float>(at); });
  if (dtype == kFloat16) return use([](At at) { return from_float16(load<uint16_t>(at)); });
  if (dtype == kBFloat16) {
    return use([](At at) { return std::bit_cast<float>(uint32_t{load<uint16_t>(at)} << 16); });
  }
  return use([](At at) { return static_cast<float>(load<double>(at)); });
}

Cover row_cover(const std::byte* at, const Rows& mask, int64_t count) {
  if (mask.dtype == kBool && mask.dim_stride == 1) {
    // Written so that the compiler vectorizes it.
    uint8_t least = 0xff, most = 0;
    for (int64_t i = 0; i < count; ++i) {
      least = std::min(least, static_cast<uint8_t>(at[i]));
      most = std::max(most, static_cast<uint8_t>(at[i]));
    }
    return least ? Cover::kAll : most ? Cover::kSome : Cover::kNone;
  }
  return with_reader(mask.dtype, [&](auto read) {
    const float first = read(at);
    if (first != 0 && first != -INFINITY) return Cover::kSome;
    for (int64_t i = 1; i < count; ++i) {
      if (read(at + i * mask.dim_stride) != first) return Cover::kSome;
    }
    return first == 0 ? Cover::kAll : Cover::kNone;
  });
}

}  // namespace

float load_number(const std::byte* at, DType dtype) {
  return with_reader(dtype, [at](auto read) { return read(at); });
}

const std::byte* Visibility::mask_at(int64_t query, int64_t head, int64_t token) const {
  return job_.mask.at(segment_.batch, job_.mask_queries - segment_.count + query, head) +
         (token - first_masked()) * job_.mask.dim_stride;
}

Cover Visibility::mask_cover(Range queries, Range heads, Range tokens) const {
  const int64_t first = std::max(tokens.begin, first_masked());
  if (first >= tokens.end) return Cover::kAll;
  if (job_.mask.token_stride == 0) queries.end = queries.begin + 1;
  if (job_.mask.head_stride == 0) heads.end = heads.begin + 1;
  bool shown = first > tokens.begin, hidden = false;
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const Cover cover = row_cover(mask_at(query, head, first), job_.mask, tokens.end - first);
      shown |= cover != Cover::kNone;
      hidden |= cover != Cover::kAll;
      if (shown && hidden) return Cover::kSome;
    }
  }
  return shown ? Cover::kAll : Cover::kNone;
}

void Visibility::apply(int64_t query, int64_t head, Range tokens, float* scores,
                       int64_t stride) const {
  const int64_t end = std::clamp(limit(query), tokens.begin, tokens.end);
  for (int64_t token = end; token < tokens.end; ++token) {
    scores[(token - tokens.begin) * stride] = -INFINITY;
  }
  const int64_t first = std::max(tokens.begin, first_masked());
  if (!job_.mask.data || first >= end) return;
  with_reader(job_.mask.dtype, [&](auto read) {
    const std::byte* const row = mask_at(query, head, first);
    const int64_t step = job_.mask.dim_stride;
    for (int64_t token = first; token < end; ++token) {
      float& score = scores[(token - tokens.begin) * stride];
      const float term = read(row + (token - first) * step);
      // A hidden token stays hidden even if its score is NaN or infinite.
      score = term == -INFINITY ? term : score + term;
    }
  });
}

}  // namespace kvx::cpu
