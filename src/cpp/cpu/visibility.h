#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "core/jobs.h"

namespace kvx::cpu {

// How much of a rectangle of scores counts. With kAll, none needs changing either.
enum class Cover { kNone, kSome, kAll };

// Half-open ranges of a segment's queries, of query heads, or of tokens.
struct Range {
  int64_t begin, end;
};

// Which tokens a segment's queries see, by causality, the window and the mask. It takes and gives
// tokens as the segment counts them. Inside, a token's *index* also counts the freed ones.
class Visibility {
 public:
  Visibility(const AttendJob& job, const Segment& segment);

  // The query sees no token from here on.
  int64_t limit(int64_t query) const {
    return job_.causal ? segment_.end - segment_.count + query + 1 : segment_.end;
  }
  // Before this token, the queries see only sinks.
  int64_t window_start(Range queries) const;

  Cover cover(Range queries, Range heads, Range tokens) const {
    if (tokens.begin >= limit(queries.end - 1)) return Cover::kNone;
    Cover cover = job_.window ? window_cover(queries, tokens) : Cover::kAll;
    if (job_.mask.data && cover != Cover::kNone) {
      cover = std::min(cover, mask_cover(queries, heads, tokens));
    }
    return tokens.end > limit(queries.begin) ? std::min(cover, Cover::kSome) : cover;
  }

  // Adds the mask to one row's scores, which lie `stride` apart, and sets hidden ones to -inf.
  void apply(int64_t query, int64_t head, Range tokens, float* scores, int64_t stride) const;

 private:
  int64_t index_of(int64_t token) const {
    return token < segment_.gap_begin ? token : token + segment_.gap;
  }
  // The first token whose index is at least this.
  int64_t token_at(int64_t index) const {
    return std::max(index - segment_.gap, std::clamp<int64_t>(index, 0, segment_.gap_begin));
  }
  int64_t position(int64_t index) const {
    return index < first_placed_ ? index : segment_.positions[index - first_placed_];
  }
  // The least position in the query's window.
  int64_t horizon(int64_t query) const {
    return position(length_ - segment_.count + query) - job_.window + 1;
  }
  // The least and the greatest of those.
  std::pair<int64_t, int64_t> horizons(Range queries) const;
  Cover window_cover(Range queries, Range tokens) const;

  // The masked ones among `tokens`, as two runs of consecutive indices.
  std::array<Range, 2> masked_runs(Range tokens) const;
  const std::byte* mask_at(int64_t query, int64_t head, int64_t token) const;
  Cover mask_cover(Range queries, Range heads, Range tokens) const;

  const AttendJob& job_;
  const Segment& segment_;
  const int64_t length_;        // in indices
  const int64_t first_placed_;  // the first index that has a position of its own
};

// One element of a float16, bfloat16, float32 or float64 tensor.
float load_number(const std::byte* at, DType dtype);

}  // namespace kvx::cpu
