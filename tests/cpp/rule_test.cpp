// The rule's bounds and shortcuts against its answer for each single score, on seeded cases.
#include <cmath>
#include <random>
#include <vector>

#include "check.h"
#include "cpu/tile_visibility.h"

using kvx::ExactPart;
using kvx::cpu::Cover;
using kvx::cpu::Range;
using kvx::cpu::TileVisibility;

namespace {

constexpr int kCases = 3000;
constexpr int kHeads = 2;

// One segment and one rule, with options that the cache or kvx::ops can combine.
class Case {
 public:
  explicit Case(int seed) : random_(seed) {
    job.keys.block_size = between(1, 8);
    length = between(1, 70);
    segment.end = length;
    segment.count = between(1, std::min(length, 9));
    job.rule.causal = !one_in(4);
    job.rule.skips_shortcuts = one_in(4);
    if (one_in(4)) {
      choose_blocks();
    } else if (one_in(2)) {
      add_window();
    }
    if (one_in(2)) add_exact_part();
    if (one_in(3)) add_positions();
    if (one_in(3)) add_mask();
  }

  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  // A range within [0, size) that is not empty.
  Range range_within(int size, int longest) {
    const int begin = between(0, size - 1);
    return {begin, between(begin + 1, std::min(size, begin + longest))};
  }

  kvx::AttendJob job;
  kvx::Segment segment{};
  int length;  // in indices

 private:
  bool one_in(int count) { return between(1, count) == 1; }

  void choose_blocks() {
    const int size = job.keys.block_size;
    segment.count = 1;
    segment.end = 0;
    for (int block = 0; block * size < length; ++block) {
      if (one_in(2)) continue;
      chosen_.push_back(block);
      segment.end += std::min(size, length - block * size);
    }
    segment.chosen = chosen_.data();
    segment.gap = length - segment.end;
  }

  void add_window() {
    job.rule.window = between(1, 30);
    job.rule.sink_tokens = between(0, 6);
    const int before_queries = length - segment.count;
    segment.gap_begin = between(0, before_queries);
    segment.gap = between(0, before_queries - segment.gap_begin);
    segment.end = length - segment.gap;
  }

  void add_exact_part() {
    job.rule.exact = ExactPart::kExcept;
    job.rule.exact_last = between(0, 20);
    segment.exact_head = between(0, std::min(length, 6));
    segment.exact_from = between(segment.exact_head, length);
    if (segment.chosen || one_in(2)) return;
    // The exact copy holds all but the tokens between its two ends.
    job.rule.exact = ExactPart::kOnly;
    segment.gap_begin = segment.exact_head;
    segment.gap = segment.exact_from - segment.exact_head;
    segment.end = length - segment.gap;
  }

  void add_positions() {
    positions_.resize(between(segment.count, std::min<int>(length, segment.count + 8)));
    for (int64_t& position : positions_) {
      position = one_in(30) ? INT64_MAX / 2 : between(std::max(length - 20, 0), length + 5);
    }
    segment.positions = positions_;
  }

  void add_mask() {
    job.rule.mask_queries = segment.count + between(0, 2);
    job.rule.mask_tokens = between(1, length + 3);
    // Long runs of one term make tiles that are wholly shown or wholly hidden.
    constexpr float kTerms[] = {0, 0, -INFINITY, 0.5f};
    mask_.resize(job.rule.mask_queries * kHeads * job.rule.mask_tokens);
    float term = 0;
    for (float& element : mask_) {
      if (one_in(25)) term = kTerms[between(0, 3)];
      element = term;
    }
    const int64_t row_bytes = job.rule.mask_tokens * sizeof(float);
    job.mask = {.data = mask_.data(),
                .dtype = kvx::kFloat32,
                .token_stride = one_in(3) ? 0 : kHeads * row_bytes,
                .head_stride = one_in(3) ? 0 : row_bytes,
                .dim_stride = sizeof(float)};
  }

  std::mt19937 random_;
  std::vector<int32_t> chosen_;
  std::vector<int64_t> positions_;
  std::vector<float> mask_;
};

template <class Body>
void for_cases(const Body& body) {
  for (int seed = 0; seed < kCases; ++seed) {
    Case drawn(seed);
    if (drawn.segment.end > 0) body(seed, drawn, TileVisibility(drawn.job, drawn.segment));
  }
}

// Calls body(query, token, term) for each score of some queries and tokens, in all heads.
template <class Body>
void for_terms(const TileVisibility& rule, Range queries, Range tokens, const Body& body) {
  for (int query = queries.begin; query < queries.end; ++query) {
    for (int head = 0; head < kHeads; ++head) {
      for (int token = tokens.begin; token < tokens.end; ++token) {
        body(query, token, rule.term({query, head}, token));
      }
    }
  }
}

}  // namespace

TEST(token_at_finds_the_first_token_from_an_index_on) {
  for_cases([](int seed, Case& drawn, const TileVisibility& rule) {
    int token = 0;
    for (int index = -2; index < drawn.length + 2; ++index) {
      while (token < drawn.segment.end && rule.index_of(token) < index) ++token;
      CHECK(rule.token_at(index) == token, "seed ", seed, ", index ", index);
    }
  });
}

TEST(queries_see_no_token_outside_their_reach) {
  int64_t skipped = 0;
  for_cases([&](int seed, Case& drawn, const TileVisibility& rule) {
    const Range queries = drawn.range_within(drawn.segment.count, 9);
    const kvx::Reach reach = rule.reach(queries.begin, queries.end - 1);
    std::vector<bool> is_read(drawn.segment.end);
    for (int place = 0; place < reach.visible; ++place) is_read.at(token_in(reach, place)) = true;
    for_terms(rule, queries, {0, drawn.segment.end}, [&](int query, int token, float term) {
      const bool is_within = is_read[token] && token < rule.limit(query);
      CHECK(is_within || term == -INFINITY, "seed ", seed, ", token ", token);
    });
    skipped += reach.skipped;
  });
  CHECK(skipped > kCases);
}

TEST(plain_tokens_have_the_term_zero) {
  int64_t checked = 0;
  for_cases([&](int seed, Case& drawn, const TileVisibility& rule) {
    const int last = drawn.between(0, drawn.segment.count - 1);
    const int first = drawn.between(0, last);
    const kvx::TokenSpan plain = rule.plain_tokens(first, last);
    for_terms(rule, {first, last + 1}, {plain.begin, plain.end},
              [&](int query, int token, float term) {
                CHECK(has_shortcuts(drawn.job.rule), "seed ", seed);
                CHECK(term == 0 || token >= rule.limit(query), "seed ", seed, ", token ", token);
                ++checked;
              });
  });
  CHECK(checked > kCases);
}

TEST(common_tokens_have_the_terms_that_they_have_alone) {
  int64_t checked = 0;
  for_cases([&](int seed, Case& drawn, const TileVisibility& rule) {
    // This is the job that the CPU makes of a prefix that several sequences share.
    kvx::AttendJob job = drawn.job;
    job.rule.causal = false;
    job.rule.mask_tokens = 0;
    job.mask = {};
    const kvx::Segment prefix{.end = rule.common_tokens(),
                              .count = 1,
                              .exact_head = drawn.segment.exact_head,
                              .exact_from = drawn.segment.exact_from};
    const TileVisibility alone(job, prefix);
    for_terms(rule, {0, drawn.segment.count}, {0, prefix.end}, [&](int, int token, float term) {
      CHECK(has_shortcuts(drawn.job.rule), "seed ", seed);
      CHECK(term == alone.term({0, 0}, token), "seed ", seed, ", token ", token);
      ++checked;
    });
  });
  CHECK(checked > kCases);
}

TEST(a_tile_has_the_cover_and_the_ends_that_its_terms_allow) {
  int tiles_by_cover[3] = {};
  for_cases([&](int seed, Case& drawn, const TileVisibility& rule) {
    for (int tile = 0; tile < 8; ++tile) {
      const Range queries = drawn.range_within(drawn.segment.count, 4);
      const Range tokens = drawn.range_within(drawn.segment.end, 16);
      const Cover cover = rule.cover(queries, {0, kHeads}, tokens);
      const Range kept = rule.trim(queries, tokens);
      CHECK(cover != Cover::kAll || has_shortcuts(drawn.job.rule), "seed ", seed);
      for_terms(rule, queries, tokens, [&](int, int token, float term) {
        const bool is_read = cover != Cover::kNone && token >= kept.begin && token < kept.end;
        CHECK(is_read || term == -INFINITY, "seed ", seed, ", token ", token);
        CHECK(cover != Cover::kAll || term == 0, "seed ", seed, ", token ", token);
      });
      ++tiles_by_cover[static_cast<int>(cover)];
    }
  });
  for (const int tiles : tiles_by_cover) CHECK(tiles > kCases, tiles);
}

TEST(apply_adds_each_term_to_its_score) {
  constexpr int kStride = 2;
  for_cases([](int seed, Case& drawn, const TileVisibility& rule) {
    for (int query = 0; query < drawn.segment.count; ++query) {
      const kvx::QueryRow row{query, drawn.between(0, kHeads - 1)};
      const Range tokens = drawn.range_within(drawn.segment.end, 48);
      std::vector<float> scores((tokens.end - tokens.begin) * kStride, 3);
      rule.apply(row, tokens, scores.data(), kStride);
      for (int token = tokens.begin; token < tokens.end; ++token) {
        const float* const score = &scores[(token - tokens.begin) * kStride];
        CHECK(score[0] == 3 + rule.term(row, token), "seed ", seed, ", token ", token);
        CHECK(score[1] == 3, "seed ", seed, ", token ", token);
      }
    }
  });
}
