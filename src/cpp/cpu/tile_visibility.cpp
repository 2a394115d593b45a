#include "cpu/tile_visibility.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/numbers.h"

namespace kvx::cpu {
namespace {

Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// The caller's mask, as Visibility::term reads it.
struct HostMask {
  const std::byte* at(int64_t batch, int64_t row, int64_t head, int64_t column) const {
    return rows.at(batch, row, head) + column * rows.dim_stride;
  }
  float read(int batch, int row, int head, int column) const {
    return load_number(at(batch, row, head, column), rows.dtype);
  }

  const TensorRows& rows;
};

// The cover of `count` adjacent floats, by their bits. The compiler vectorizes the loop.
template <class Bits>
Cover adjacent_floats_cover(const std::byte* at, int64_t count, Bits minus_infinity) {
  Bits unlike_zero = 0;
  Bits unlike_hidden = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = load_unaligned<Bits>(at + i * sizeof(Bits));
    unlike_zero |= static_cast<Bits>(bits << 1);  // without the sign
    unlike_hidden |= bits ^ minus_infinity;
  }
  if (unlike_zero == 0) return Cover::kAll;
  return unlike_hidden == 0 ? Cover::kNone : Cover::kSome;
}

// The cover of `count` elements of one row of a mask.
Cover mask_row_cover(const std::byte* at, const TensorRows& mask, int64_t count) {
  if (mask.dtype == kBool && mask.dim_stride == 1) {
    // The compiler vectorizes this loop, as it has no branch.
    uint8_t least = 0xff;
    uint8_t greatest = 0;
    for (int64_t i = 0; i < count; ++i) {
      least = std::min(least, static_cast<uint8_t>(at[i]));
      greatest = std::max(greatest, static_cast<uint8_t>(at[i]));
    }
    if (least != 0) return Cover::kAll;
    return greatest != 0 ? Cover::kSome : Cover::kNone;
  }
  if (mask.dim_stride == mask.dtype.bytes()) {
    if (mask.dtype == kFloat16) return adjacent_floats_cover<uint16_t>(at, count, 0xfc00);
    if (mask.dtype == kBFloat16) return adjacent_floats_cover<uint16_t>(at, count, 0xff80);
    if (mask.dtype == kFloat32) return adjacent_floats_cover<uint32_t>(at, count, 0xff800000);
  }
  return with_number_reader(mask.dtype, [&](auto read) {
    const float first = read(at);
    if (first != 0 && first != -INFINITY) return Cover::kSome;
    for (int64_t i = 1; i < count; ++i) {
      if (read(at + i * mask.dim_stride) != first) return Cover::kSome;
    }
    return first == 0 ? Cover::kAll : Cover::kNone;
  });
}

}  // namespace

TileVisibility::TileVisibility(const AttendJob& job, const Segment& segment)
    : HostVisibility(job, segment),
      job_(job),
      segment_(segment),
      plain_(plain_tokens(0, segment.count - 1)),
      first_masked_token_(token_at(-int64_t{mask_column(0)})),
      first_placed_token_(token_at(first_placed())) {
  if (!depends_on_age(job.rule)) return;
  for (int64_t token = 0; token < segment.end;) {
    const int index = index_of(token);
    const int64_t next = token_at(zone_end(index));
    zones_[zone_count_++] = {{token, next}, seen_ages(index)};
    token = next;
  }
}

TileVisibility::Extremes TileVisibility::query_positions(Range queries) const {
  Extremes positions{query_position(queries.begin), query_position(queries.end - 1)};
  if (segment_.positions.empty()) return positions;
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    positions.least = std::min(positions.least, query_position(query));
    positions.greatest = std::max(positions.greatest, query_position(query));
  }
  return positions;
}

TileVisibility::Extremes TileVisibility::token_positions(Range tokens) const {
  Extremes positions{position_of(index_of(tokens.begin)), position_of(index_of(tokens.end - 1))};
  if (tokens.end <= first_placed_token_) return positions;
  // Positions rise up to the last token that is not placed.
  for (int64_t token = std::max(tokens.begin, first_placed_token_ - 1); token < tokens.end;
       ++token) {
    const int64_t position = position_of(index_of(token));
    positions.least = std::min(positions.least, position);
    positions.greatest = std::max(positions.greatest, position);
  }
  return positions;
}

Range TileVisibility::trim(Range queries, Range tokens) const {
  const int64_t last = queries.end - 1;
  tokens.end = std::min<int64_t>(tokens.end, limit(last));
  if (zones().empty()) return tokens;

  // The newest tokens may be too young for all of the queries.
  const Zone& newest = zones().back();
  if (tokens.end > newest.tokens.begin && segment_.positions.empty()) {
    const int64_t too_young = first_younger(query_position(last), newest.ages.begin);
    tokens.end = std::min(tokens.end, std::max(newest.tokens.begin, too_young));
  }
  const int64_t start = window_start(queries.begin, last);
  if (start == 0) return tokens;
  if (start >= tokens.end) {
    tokens.end = std::min<int64_t>(tokens.end, leading_tokens());
  } else if (tokens.begin >= leading_tokens()) {
    tokens.begin = std::max(tokens.begin, start);
  }
  return tokens;
}

Cover TileVisibility::cover_within_limits(Range queries, Range heads, Range tokens) const {
  Cover cover = zones().empty() ? Cover::kAll : age_cover(queries, tokens);
  if (job_.mask.data && cover != Cover::kNone) {
    cover = std::min(cover, mask_cover(queries, heads, tokens));
  }
  return has_shortcuts(job_.rule) ? cover : std::min(cover, Cover::kSome);
}

Cover TileVisibility::age_cover(Range queries, Range tokens) const {
  const Extremes asking = query_positions(queries);
  bool shows_some = false;
  bool hides_some = false;
  for (const Zone& zone : zones()) {
    const Range part = overlap(zone.tokens, tokens);
    if (part.begin >= part.end) continue;
    const Extremes asked = token_positions(part);
    const int64_t youngest = asking.least - asked.greatest;
    const int64_t oldest = asking.greatest - asked.least;
    shows_some |= oldest >= zone.ages.begin && youngest < zone.ages.end;
    hides_some |= youngest < zone.ages.begin || oldest >= zone.ages.end;
  }
  if (!shows_some) return Cover::kNone;
  return hides_some ? Cover::kSome : Cover::kAll;
}

int64_t TileVisibility::run_end(int64_t token, int64_t end) const {
  if (segment_.chosen) return std::min(round_up(token + 1, job_.keys.block_size), end);
  return segment_.gap && token < segment_.gap_begin ? std::min(segment_.gap_begin, end) : end;
}

const std::byte* TileVisibility::mask_at(int64_t query, int64_t head, int64_t token) const {
  return HostMask{job_.mask}.at(segment_.batch, mask_row(query), head,
                                mask_column(index_of(token)));
}

Cover TileVisibility::mask_cover(Range queries, Range heads, Range tokens) const {
  const TensorRows& mask = job_.mask;
  if (mask.token_stride == 0) queries.end = queries.begin + 1;
  if (mask.head_stride == 0) heads.end = heads.begin + 1;
  bool shows_some = first_masked_token_ > tokens.begin;
  bool changes_some = false;
  for (int64_t token = std::max(first_masked_token_, tokens.begin); token < tokens.end;) {
    const int64_t count = run_end(token, tokens.end) - token;
    const std::byte* const corner = mask_at(0, 0, token);
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        const std::byte* const row = corner + (query * mask.token_stride + head * mask.head_stride);
        const Cover cover = mask_row_cover(row, mask, count);
        shows_some |= cover != Cover::kNone;
        changes_some |= cover != Cover::kAll;
        if (shows_some && changes_some) return Cover::kSome;
      }
    }
    token += count;
  }
  return shows_some ? Cover::kAll : Cover::kNone;
}

float TileVisibility::term(QueryRow row, int64_t token) const {
  return Visibility::term(HostMask{job_.mask}, row, token);
}

void TileVisibility::apply(QueryRow row, Range tokens, float* scores, int64_t stride) const {
  const auto score = [&](int64_t token) -> float& {
    return scores[(token - tokens.begin) * stride];
  };
  const auto hide = [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) score(token) = -INFINITY;
  };
  const int64_t end = std::clamp<int64_t>(limit(row.query), tokens.begin, tokens.end);
  hide(end, tokens.end);
  const float slope = slope_of(job_.rule, row.head);
  if (!has_shortcuts(job_.rule)) {
    const HostMask mask{job_.mask};
    for (int64_t token = tokens.begin; token < end; ++token) {
      score(token) = add_term(score(token), Visibility::term(mask, row, token, slope));
    }
    return;
  }

  if (job_.mask.data) {
    with_number_reader(job_.mask.dtype, [&](auto read) {
      const int64_t step = job_.mask.dim_stride;
      for (int64_t token = std::max(first_masked_token_, tokens.begin); token < end;) {
        const std::byte* const terms = mask_at(row.query, row.head, token);
        const int64_t count = run_end(token, end) - token;
        for (int64_t i = 0; i < count; ++i) {
          score(token + i) = add_term(score(token + i), read(terms + i * step) * slope);
        }
        token += count;
      }
    });
  }
  if (zones().empty()) return;

  const int64_t position = query_position(row.query);
  for (const Zone& zone : zones()) {
    const Range part = overlap(zone.tokens, {tokens.begin, end});
    if (part.begin >= part.end) continue;
    // The tokens that are not placed get younger one by one, so a zone shows one range of them.
    const int64_t placed = std::clamp(first_placed_token_, part.begin, part.end);
    hide(part.begin, std::min(first_younger(position, zone.ages.end), placed));
    hide(std::max(first_younger(position, zone.ages.begin), part.begin), placed);
    for (int64_t token = placed; token < part.end; ++token) {
      if (!holds(zone.ages, position - position_of(index_of(token)))) score(token) = -INFINITY;
    }
  }
}

}  // namespace kvx::cpu
