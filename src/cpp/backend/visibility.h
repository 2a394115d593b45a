#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "backend/jobs.h"

namespace kvx {

// How much of a rectangle of scores counts. With kAll, none needs changing either.
enum class Cover { kNone, kSome, kAll };

// Half-open ranges of a segment's queries, of query heads, or of tokens.
struct Range {
  int64_t begin, end;
};

// Which tokens a segment's queries see, by causality, the window, the mask and the job's share of
// the exact tokens. It takes and gives tokens as the segment counts them. A token's *index* also
// counts the freed and the unchosen ones.
class Visibility {
 public:
  Visibility(const AttendJob& job, const Segment& segment);

  // The query sees no token from here on.
  int64_t limit(int64_t query) const {
    const bool hides = job_.rule.causal && !segment_.chosen;
    return hides ? token_at(length_ - segment_.count + query + 1) : segment_.end;
  }
  // Before this token, the queries see only the first `leading()`.
  int64_t window_start(Range queries) const;
  int64_t leading() const {
    return job_.rule.exact == ExactPart::kOnly ? std::max(sinks_, segment_.exact_head) : sinks_;
  }

  // Drops tokens at either end that none of the queries sees. It may leave `end` before `begin`.
  Range trim(Range queries, Range tokens) const;

  Cover cover(Range queries, Range heads, Range tokens) const {
    if (tokens.begin >= limit(queries.end - 1)) return Cover::kNone;
    Cover cover = job_.rule.window ? window_cover(queries, tokens) : Cover::kAll;
    if (job_.rule.exact != ExactPart::kNone) cover = std::min(cover, exact_cover(queries, tokens));
    if (job_.mask.data && cover != Cover::kNone) {
      cover = std::min(cover, mask_cover(queries, heads, tokens));
    }
    return tokens.end > limit(queries.begin) ? std::min(cover, Cover::kSome) : cover;
  }

  // Adds the mask to one row's scores, which lie `stride` apart, and sets hidden ones to -inf.
  void apply(int64_t query, int64_t head, Range tokens, float* scores, int64_t stride) const;

  int64_t index_of(int64_t token) const {
    const int64_t size = job_.keys.block_size;
    if (segment_.chosen) return segment_.chosen[token / size] * size + token % size;
    return token < segment_.gap_begin ? token : token + segment_.gap;
  }

 private:
  // The first token whose index is at least this.
  int64_t token_at(int64_t index) const {
    if (segment_.chosen) return chosen_token_at(index);
    return std::max(index - segment_.gap, std::clamp<int64_t>(index, 0, segment_.gap_begin));
  }
  int64_t chosen_token_at(int64_t index) const;
  int64_t position(int64_t index) const {
    return index < first_placed_ ? index : segment_.positions[index - first_placed_];
  }
  int64_t query_position(int64_t query) const { return position(length_ - segment_.count + query); }
  // The least and the greatest position.
  std::pair<int64_t, int64_t> query_positions(Range queries) const;
  std::pair<int64_t, int64_t> token_positions(Range tokens) const;
  // How many of the tokens are among the queries' `reach` latest positions.
  Cover recent_cover(Range queries, Range tokens, int64_t reach) const;
  Cover window_cover(Range queries, Range tokens) const;
  Cover exact_cover(Range queries, Range tokens) const;

  // Where the run of consecutive indices that starts with `token` ends.
  int64_t run_end(int64_t token, int64_t end) const;
  const std::byte* mask_at(int64_t query, int64_t head, int64_t token) const;
  Cover mask_cover(Range queries, Range heads, Range tokens) const;

  const AttendJob& job_;
  const Segment& segment_;
  const int64_t length_;        // in indices
  const int64_t first_placed_;  // the first index that has a position of its own
  const int64_t sinks_, first_masked_, exact_head_, exact_from_;  // in tokens
};

}  // namespace kvx
