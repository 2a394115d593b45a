// Applies the rule of backend/attention_rule.h to whole tiles of scores.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/jobs.h"
#include "backend/packing.h"

namespace kvx::cpu {

// How many of a tile's scores count. With kAll, none needs changing either.
enum class Cover { kNone, kSome, kAll };

// A half-open range of a segment's queries, of query heads, or of tokens.
struct Range {
  int64_t begin;
  int64_t end;
};

// It knows no option by name. It goes by Visibility's bounds and zones and by the mask, and asks
// for each score's term where the rule has no shortcuts.
class TileVisibility : public HostVisibility {
 public:
  TileVisibility(const AttendJob& job, const Segment& segment);

  // Drops tokens at either end that none of the queries sees. It may leave `end` before `begin`.
  Range trim(Range queries, Range tokens) const;

  Cover cover(Range queries, Range heads, Range tokens) const {
    if (tokens.begin >= limit(queries.end - 1)) return Cover::kNone;
    const bool is_plain = tokens.begin >= plain_.begin && tokens.end <= plain_.end;
    const Cover cover = is_plain ? Cover::kAll : cover_within_limits(queries, heads, tokens);
    return tokens.end > limit(queries.begin) ? std::min(cover, Cover::kSome) : cover;
  }

  // Adds the terms to one row's scores, which lie `stride` apart. Hidden ones become -inf.
  void apply(QueryRow row, Range tokens, float* scores, int64_t stride) const;

  // What to add to one score.
  float term(QueryRow row, int64_t token) const;

 private:
  // Tokens that are all seen at the same ages.
  struct Zone {
    Range tokens;
    Ages ages;
  };
  // The least and the greatest of some positions.
  struct Extremes {
    int64_t least;
    int64_t greatest;
  };

  std::span<const Zone> zones() const { return {zones_.data(), zone_count_}; }
  Extremes query_positions(Range queries) const;
  Extremes token_positions(Range tokens) const;
  // The first token that is younger than `age` for a query at `position`, if none is placed.
  int64_t first_younger(int64_t position, int64_t age) const {
    return token_at(std::min(position - age, kMaxTokens) + 1);
  }

  Cover cover_within_limits(Range queries, Range heads, Range tokens) const;
  Cover age_cover(Range queries, Range tokens) const;
  Cover mask_cover(Range queries, Range heads, Range tokens) const;
  // Where the run of consecutive indices that starts with `token` ends.
  int64_t run_end(int64_t token, int64_t end) const;
  const std::byte* mask_at(int64_t query, int64_t head, int64_t token) const;

  const AttendJob& job_;
  const Segment& segment_;
  const TokenSpan plain_;  // for all queries
  const int64_t first_masked_token_;
  const int64_t first_placed_token_;
  std::array<Zone, kMostZones> zones_;
  size_t zone_count_ = 0;  // none if the rule does not depend on age
};

}  // namespace kvx::cpu
