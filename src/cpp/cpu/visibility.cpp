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

Visibility::Visibility(const AttendJob& job, const Segment& segment)
    : job_(job),
      segment_(segment),
      length_(segment.end + segment.gap),
      first_placed_(length_ - std::ssize(segment.positions)) {}

std::pair<int64_t, int64_t> Visibility::horizons(Range queries) const {
  int64_t least = horizon(queries.begin), most = horizon(queries.end - 1);
  for (int64_t query = queries.begin; !segment_.positions.empty() && query < queries.end; ++query) {
    least = std::min(least, horizon(query));
    most = std::max(most, horizon(query));
  }
  return {least, most};
}

int64_t Visibility::window_start(Range queries) const {
  return job_.window ? token_at(std::min(horizons(queries).first, first_placed_)) : 0;
}

Cover Visibility::window_cover(Range queries, Range tokens) const {
  const int64_t first = std::max(tokens.begin, job_.sink_tokens);
  if (first >= tokens.end) return Cover::kAll;
  int64_t earliest = position(index_of(first)), latest = position(index_of(tokens.end - 1));
  for (int64_t token = std::max(first, token_at(first_placed_) - 1); token < tokens.end; ++token) {
    earliest = std::min(earliest, position(index_of(token)));
    latest = std::max(latest, position(index_of(token)));
  }
  const auto [least, most] = horizons(queries);
  if (earliest >= most) return Cover::kAll;
  return latest < least && first == tokens.begin ? Cover::kNone : Cover::kSome;
}

std::array<Range, 2> Visibility::masked_runs(Range tokens) const {
  const int64_t first = std::clamp(token_at(length_ - job_.mask_tokens), tokens.begin, tokens.end);
  const int64_t split = segment_.gap ? std::clamp(segment_.gap_begin, first, tokens.end) : first;
  return {Range{first, split}, Range{split, tokens.end}};
}

const std::byte* Visibility::mask_at(int64_t query, int64_t head, int64_t token) const {
  return job_.mask.at(segment_.batch, job_.mask_queries - segment_.count + query, head) +
         (index_of(token) - length_ + job_.mask_tokens) * job_.mask.dim_stride;
}

Cover Visibility::mask_cover(Range queries, Range heads, Range tokens) const {
  if (job_.mask.token_stride == 0) queries.end = queries.begin + 1;
  if (job_.mask.head_stride == 0) heads.end = heads.begin + 1;
  const std::array<Range, 2> runs = masked_runs(tokens);
  bool shown = runs[0].begin > tokens.begin, hidden = false;
  for (const Range run : runs) {
    for (int64_t query = queries.begin; run.begin < run.end && query < queries.end; ++query) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        const Cover cover =
            row_cover(mask_at(query, head, run.begin), job_.mask, run.end - run.begin);
        shown |= cover != Cover::kNone;
        hidden |= cover != Cover::kAll;
        if (shown && hidden) return Cover::kSome;
      }
    }
  }
  return shown ? Cover::kAll : Cover::kNone;
}

void Visibility::apply(int64_t query, int64_t head, Range tokens, float* scores,
                       int64_t stride) const {
  const auto score = [&](int64_t token) -> float& {
    return scores[(token - tokens.begin) * stride];
  };
  const int64_t end = std::clamp(limit(query), tokens.begin, tokens.end);
  if (job_.mask.data) {
    with_reader(job_.mask.dtype, [&](auto read) {
      for (const Range run : masked_runs({tokens.begin, end})) {
        if (run.begin == run.end) continue;
        const std::byte* const row = mask_at(query, head, run.begin);
        const int64_t step = job_.mask.dim_stride;
        for (int64_t token = run.begin; token < run.end; ++token) {
          const float term = read(row + (token - run.begin) * step);
          // A hidden token stays hidden even if its score is NaN or infinite.
          score(token) = term == -INFINITY ? term : score(token) + term;
        }
      }
    });
  }
  for (int64_t token = end; token < tokens.end; ++token) score(token) = -INFINITY;
  if (!job_.window) return;
  const int64_t least = horizon(query);
  for (int64_t token = std::max(tokens.begin, job_.sink_tokens); token < end; ++token) {
    if (position(index_of(token)) < least) score(token) = -INFINITY;
  }
}

}  // namespace kvx::cpu
