#pragma once

#include <cstdint>

#include "core/jobs.h"

namespace kvx::cpu {

// How much of a rectangle of scores counts. With kAll, none needs changing either.
enum class Cover { kNone, kSome, kAll };

// Half-open ranges of a segment's queries, of query heads, or of tokens.
struct Range {
  int64_t begin, end;
};

// Which tokens a segment's queries see, by causality and the mask.
class Visibility {
 public:
  Visibility(const AttendJob& job, const Segment& segment) : job_(job), segment_(segment) {}

  // The query sees no token from here on.
  int64_t limit(int64_t query) const {
    return job_.causal ? segment_.end - segment_.count + query + 1 : segment_.end;
  }

  Cover cover(Range queries, Range heads, Range tokens) const {
    if (tokens.begin >= limit(queries.end - 1)) return Cover::kNone;
    const Cover masked = job_.mask.data ? mask_cover(queries, heads, tokens) : Cover::kAll;
    return masked == Cover::kAll && tokens.end > limit(queries.begin) ? Cover::kSome : masked;
  }

  // Adds the mask to one row's scores, which lie `stride` apart, and sets hidden ones to -inf.
  void apply(int64_t query, int64_t head, Range tokens, float* scores, int64_t stride) const;

 private:
  int64_t first_masked() const { return segment_.end - job_.mask_tokens; }
  const std::byte* mask_at(int64_t query, int64_t head, int64_t token) const;
  Cover mask_cover(Range queries, Range heads, Range tokens) const;

  const AttendJob& job_;
  const Segment& segment_;
};

// One element of a float16, bfloat16, float32 or float64 tensor.
float load_number(const std::byte* at, DType dtype);

}  // namespace kvx::cpu
