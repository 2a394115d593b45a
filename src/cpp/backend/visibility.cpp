#include "backend/visibility.h"

#include <algorithm>
#include <cmath>

#include "backend/limits.h"
#include "base/numbers.h"

namespace kvx {
namespace {

Cover row_cover(const std::byte* at, const TensorRows& mask, int64_t count) {
  if (mask.dtype == kBool && mask.dim_stride == 1) {
    // Written so that the compiler vectorizes it.
    uint8_t least = 0xff, most = 0;
    for (int64_t i = 0; i < count; ++i) {
      least = std::min(least, static_cast<uint8_t>(at[i]));
      most = std::max(most, static_cast<uint8_t>(at[i]));
    }
    return least ? Cover::kAll : most ? Cover::kSome : Cover::kNone;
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

Visibility::Visibility(const AttendJob& job, const Segment& segment)
    : job_(job),
      segment_(segment),
      length_(segment.end + segment.gap),
      first_placed_(length_ - std::ssize(segment.positions)),
      sinks_(token_at(job.rule.sink_tokens)),
      first_masked_(token_at(length_ - job.rule.mask_tokens)),
      exact_head_(token_at(segment.exact_head)),
      exact_from_(token_at(segment.exact_from)) {}

int64_t Visibility::chosen_token_at(int64_t index) const {
  const int64_t size = job_.keys.block_size;
  const std::span chosen(segment_.chosen, ceil_div(segment_.end, size));
  index = std::max<int64_t>(index, 0);
  const auto entry = std::ranges::lower_bound(chosen, index / size);
  const bool within = entry != chosen.end() && *entry == index / size;
  return std::min((entry - chosen.begin()) * size + (within ? index % size : 0), segment_.end);
}

std::pair<int64_t, int64_t> Visibility::query_positions(Range queries) const {
  int64_t least = query_position(queries.begin), most = query_position(queries.end - 1);
  for (int64_t query = queries.begin; !segment_.positions.empty() && query < queries.end; ++query) {
    least = std::min(least, query_position(query));
    most = std::max(most, query_position(query));
  }
  return {least, most};
}

std::pair<int64_t, int64_t> Visibility::token_positions(Range tokens) const {
  int64_t least = position(index_of(tokens.begin)), most = position(index_of(tokens.end - 1));
  if (segment_.positions.empty()) return {least, most};
  for (int64_t token = std::max(tokens.begin, token_at(first_placed_) - 1); token < tokens.end;
       ++token) {
    least = std::min(least, position(index_of(token)));
    most = std::max(most, position(index_of(token)));
  }
  return {least, most};
}

int64_t Visibility::window_start(Range queries) const {
  int64_t reach = job_.rule.window ? job_.rule.window : INT32_MAX;
  if (job_.rule.exact == ExactPart::kOnly) reach = std::min<int64_t>(reach, job_.rule.exact_last);
  if (reach == INT32_MAX) return 0;
  return token_at(std::min(query_positions(queries).first - reach + 1, first_placed_));
}

Range Visibility::trim(Range queries, Range tokens) const {
  tokens.end = std::min(tokens.end, limit(queries.end - 1));
  if (job_.rule.exact == ExactPart::kExcept && segment_.positions.empty()) {
    const int64_t recent = token_at(query_position(queries.end - 1) - job_.rule.exact_last + 1);
    tokens.end = std::min(tokens.end, std::max(exact_from_, recent));
  }
  const int64_t start = window_start(queries);
  if (start >= tokens.end) {
    tokens.end = std::min(tokens.end, leading());
  } else if (tokens.begin >= leading()) {
    tokens.begin = std::max(tokens.begin, start);
  }
  return tokens;
}

Cover Visibility::recent_cover(Range queries, Range tokens, int64_t reach) const {
  const auto [earliest, latest] = token_positions(tokens);
  const auto [least, most] = query_positions(queries);
  return earliest > most - reach  ? Cover::kAll
         : latest > least - reach ? Cover::kSome
                                  : Cover::kNone;
}

Cover Visibility::window_cover(Range queries, Range tokens) const {
  const int64_t first = std::max(tokens.begin, sinks_);
  if (first >= tokens.end) return Cover::kAll;
  const Cover cover = recent_cover(queries, {first, tokens.end}, job_.rule.window);
  return first == tokens.begin ? cover : std::max(cover, Cover::kSome);
}

Cover Visibility::exact_cover(Range queries, Range tokens) const {
  Cover exact = Cover::kSome;
  if (tokens.end <= exact_head_) {
    exact = Cover::kAll;
  } else if (tokens.begin >= exact_from_) {
    exact = recent_cover(queries, tokens, job_.rule.exact_last);
  } else if (tokens.begin >= exact_head_ && tokens.end <= exact_from_) {
    exact = Cover::kNone;
  }
  if (job_.rule.exact == ExactPart::kOnly || exact == Cover::kSome) return exact;
  return exact == Cover::kAll ? Cover::kNone : Cover::kAll;
}

int64_t Visibility::run_end(int64_t token, int64_t end) const {
  if (segment_.chosen) return std::min(round_up(token + 1, job_.keys.block_size), end);
  return segment_.gap && token < segment_.gap_begin ? std::min(segment_.gap_begin, end) : end;
}

const std::byte* Visibility::mask_at(int64_t query, int64_t head, int64_t token) const {
  return job_.mask.at(segment_.batch, job_.rule.mask_queries - segment_.count + query, head) +
         (index_of(token) - length_ + job_.rule.mask_tokens) * job_.mask.dim_stride;
}

Cover Visibility::mask_cover(Range queries, Range heads, Range tokens) const {
  if (job_.mask.token_stride == 0) queries.end = queries.begin + 1;
  if (job_.mask.head_stride == 0) heads.end = heads.begin + 1;
  bool shown = first_masked_ > tokens.begin, hidden = false;
  for (Range run{0, std::max(first_masked_, tokens.begin)}; run.end < tokens.end;) {
    run = {run.end, run_end(run.end, tokens.end)};
    for (int64_t query = queries.begin; query < queries.end; ++query) {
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
    with_number_reader(job_.mask.dtype, [&](auto read) {
      for (Range run{0, std::max(first_masked_, tokens.begin)}; run.end < end;) {
        run = {run.end, run_end(run.end, end)};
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
  const auto hide = [&](int64_t from, int64_t to) {
    to = std::min(to, tokens.end);
    for (int64_t token = std::max(from, tokens.begin); token < to; ++token) {
      score(token) = -INFINITY;
    }
  };
  // From a token on, hides those that are out of reach, or else those within it.
  const auto hide_by_age = [&](int64_t from, int64_t reach, bool older) {
    const int64_t oldest = query_position(query) - reach + 1;
    const int64_t recent = token_at(std::min(oldest, first_placed_));
    const int64_t placed = token_at(first_placed_);
    older ? hide(from, recent) : hide(std::max(from, recent), placed);
    for (int64_t token = std::max({from, placed, tokens.begin}); token < end; ++token) {
      if ((position(index_of(token)) < oldest) == older) score(token) = -INFINITY;
    }
  };
  hide(end, tokens.end);
  if (job_.rule.window) hide_by_age(sinks_, job_.rule.window, true);
  if (job_.rule.exact == ExactPart::kNone) return;
  const bool only = job_.rule.exact == ExactPart::kOnly;
  only ? hide(exact_head_, exact_from_) : hide(0, exact_head_);
  hide_by_age(std::max(exact_head_, exact_from_), job_.rule.exact_last, only);
}

}  // namespace kvx
