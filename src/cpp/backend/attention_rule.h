// The rule for which tokens a query sees, and with what score. Every back end's kernels use it, so
// this header compiles as C++, as CUDA and as Metal: see base/portable.h.
//
// To add an option that hides tokens or adds to their scores:
//   1. give AttentionRule a field for it;
//   2. use that in Visibility::sees or in Visibility::term;
//   3. make has_shortcuts false while it is on.
// An option that shows tokens which the others hide must also widen Visibility's bounds.
//
// A *token* is counted as its segment's block table holds it. Its *index* also counts the tokens
// that a window has freed and those of blocks that were not chosen. Its *position* is its index,
// unless the caller gave another. Its *age* is the query's position minus its own.
#pragma once

#include "backend/tables.h"
#include "base/portable.h"

namespace kvx {

// A job sees all tokens, only those that are exact for the query, or all but those.
enum class ExactPart : int32_t { kNone, kOnly, kExcept };
// The same for the sinks, which a shifted layer attends to with other queries than the rest.
enum class SinkPart : int32_t { kNone, kOnly, kExcept };

// A call's options, which every kernel gets whole. Each field has 4 bytes, so that the host and the
// GPUs agree on the layout. But for the scale, 0 turns an option off.
struct AttentionRule {
  float scale;  // kernels multiply the queries by it
  float softcap;
  int32_t causal;
  int32_t window;
  int32_t sink_tokens;
  // The mask's sizes. It is aligned with each segment's last query and last token.
  int32_t mask_queries;
  int32_t mask_tokens;
  ExactPart exact;
  int32_t exact_last;       // how many of a query's latest tokens count as exact
  int32_t skips_shortcuts;  // gives the same results more slowly, which tests the shortcuts
  // ALiBi: the first `alibi_heads` heads have slopes that fall by `alibi_step` powers of 2.
  int32_t alibi_heads;
  float alibi_step;
  int32_t alibi_from_mask;  // whether the slopes multiply the mask, instead of the tokens' ages
  SinkPart sinks;           // only with a window
};

KVX_INLINE bool penalizes_age(KVX_ARGUMENT AttentionRule& rule) {
  return rule.alibi_heads != 0 && rule.alibi_from_mask == 0;
}

// Whether causality, Visibility::seen_ages and the mask are all that decides a score's term. If so,
// kernels handle whole ranges of tokens at once. If not, they call Visibility::term for each score.
KVX_INLINE bool has_shortcuts(KVX_ARGUMENT AttentionRule& rule) {
  return rule.skips_shortcuts == 0 && !penalizes_age(rule);
}

KVX_INLINE bool depends_on_age(KVX_ARGUMENT AttentionRule& rule) {
  return rule.window != 0 || rule.exact != ExactPart::kNone;
}

// Whether the terms of a sequence's old tokens are the same for any query, of any sequence.
KVX_INLINE bool treats_old_tokens_alike(KVX_ARGUMENT AttentionRule& rule) {
  return has_shortcuts(rule) && rule.window == 0 && rule.exact != ExactPart::kOnly;
}

// About the most tokens that one query sees. It only guides how work is split.
KVX_INLINE int64_t most_seen_tokens(KVX_ARGUMENT AttentionRule& rule) {
  if (rule.sinks == SinkPart::kOnly) return rule.sink_tokens;
  return rule.window != 0 ? int64_t(rule.window) + rule.sink_tokens : int64_t(0x7fffffff);
}

// A hidden token stays hidden even if its score is NaN or infinite.
KVX_INLINE float add_term(float score, float term) {
  return term == -INFINITY ? term : score + term;
}

KVX_INLINE float precise_tanh(float x) {
#ifdef __METAL_VERSION__
  return precise::tanh(x);
#else
  return tanhf(x);
#endif
}

// A query head's slope, or 1 without ALiBi. The slopes of further heads lie between the first ones.
KVX_INLINE float slope_of(KVX_ARGUMENT AttentionRule& rule, int head) {
  if (rule.alibi_heads == 0) return 1.0f;
  const bool is_further = head >= rule.alibi_heads;
  const float steps = is_further ? float(head - rule.alibi_heads) + 0.5f : float(head + 1);
#ifdef __METAL_VERSION__
  return precise::exp2(-steps * rule.alibi_step);
#else
  return exp2f(-steps * rule.alibi_step);
#endif
}

// Turns the product of a scaled query and a key into their score. The CPU takes the same two steps
// apart, as it caps whole vectors of products: see cap_scores.
KVX_INLINE float final_score(KVX_ARGUMENT AttentionRule& rule, float product, float term) {
  if (rule.softcap > 0.0f) product = rule.softcap * precise_tanh(product / rule.softcap);
  return add_term(product, term);
}

// A sink logit is one more score, which has no values. An infinite one would make the softmax NaN.
KVX_INLINE float sink_score(float logit) { return logit > FLT_MAX ? FLT_MAX : logit; }

// One of a segment's queries, in one query head.
struct QueryRow {
  int query;
  int head;
};

// The tokens [begin, end).
struct TokenSpan {
  int begin;
  int end;
};

// The ages [begin, end).
struct Ages {
  int64_t begin;
  int64_t end;
};

KVX_INLINE bool holds(Ages ages, int64_t age) { return age >= ages.begin && age < ages.end; }

// Positions are below 2^62, so every age lies between this and its negative.
KVX_INLINE int64_t endless_age() { return int64_t(1) << 62; }

// The `visible` tokens that some queries may see: the first `leading`, then those after `skipped`
// others.
struct Reach {
  int32_t leading;
  int32_t skipped;
  int32_t visible;
};

// Which token is at `place` among the visible ones.
KVX_INLINE int token_in(Reach reach, int place) {
  return place < reach.leading ? place : place + reach.skipped;
}

// The rule, as it applies to one segment. The rule and the segment must outlive it.
class Visibility {
 public:
  KVX_INLINE Visibility(KVX_ARGUMENT AttentionRule& rule, KVX_GLOBAL const PackedSegment& segment,
                        Tables tables)
      : rule_(&rule), segment_(&segment), tables_(tables) {}

  // ---- Tokens, indices and positions ----

  KVX_INLINE int index_of(int token) const {
    if (segment_->has_chosen == 0) {
      return token < segment_->gap_begin ? token : token + segment_->gap;
    }
    const Slot slot = slot_of(tables_, segment_->first_chosen, token);
    return int(slot.block) * tables_.block_size + int(slot.offset);
  }

  // The first token whose index is at least this, or the segment's end.
  KVX_INLINE int token_at(int64_t index) const {
    if (index <= 0) return 0;
    if (index >= index_end()) return segment_->end;
    return segment_->has_chosen != 0 ? chosen_token_at(int(index)) : unchosen_token_at(index);
  }

  // The tokens from this index on are *placed*: the caller gave their positions.
  KVX_INLINE int first_placed() const { return index_end() - segment_->positions; }

  KVX_INLINE int64_t position_of(int index) const {
    if (index < first_placed()) return index;
    return tables_.positions[segment_->first_position + (index - first_placed())];
  }

  // The queries stand for the segment's last tokens.
  KVX_INLINE int query_index(int query) const { return index_end() - segment_->count + query; }
  KVX_INLINE int64_t query_position(int query) const { return position_of(query_index(query)); }

  // The mask's row for a query, and its column for a token. That is negative for a token before
  // those that the mask covers, and for every token if there is no mask.
  KVX_INLINE int mask_row(int query) const { return rule_->mask_queries - segment_->count + query; }
  KVX_INLINE int mask_column(int index) const { return index - index_end() + rule_->mask_tokens; }

  // ---- The rule for one query and one token ----

  // The ages at which the window and the exact part show the token with this index.
  KVX_INLINE Ages seen_ages(int index) const {
    Ages ages = {-endless_age(), endless_age()};
    const bool is_sink = index < rule_->sink_tokens;
    if (rule_->window != 0 && !is_sink) ages.end = rule_->window;
    if (rule_->sinks == (is_sink ? SinkPart::kExcept : SinkPart::kOnly)) ages.end = ages.begin;
    if (rule_->exact == ExactPart::kNone) return ages;

    // The token is exact while it is younger than this.
    int64_t exact_end = -endless_age();
    if (index >= segment_->exact_from) exact_end = rule_->exact_last;
    if (index < segment_->exact_head) exact_end = endless_age();
    if (rule_->exact == ExactPart::kOnly) {
      ages.end = least(ages.end, exact_end);
    } else {
      ages.begin = exact_end;
    }
    return ages;
  }

  // seen_ages gives the same for all indices from this one up to the result. These *zones* of a
  // segment are at most kMostZones.
  enum : int32_t { kMostZones = 4 };
  KVX_INLINE int zone_end(int index) const {
    int end = index_end();
    if (index < rule_->sink_tokens) end = least(end, rule_->sink_tokens);
    if (index < segment_->exact_head) end = least(end, segment_->exact_head);
    if (index < segment_->exact_from) end = least(end, segment_->exact_from);
    return end;
  }

  // Whether the query sees the token with this index, if the mask lets it.
  KVX_INLINE bool sees(int query, int index) const {
    if (rule_->causal != 0 && index > query_index(query)) return false;
    if (!depends_on_age(*rule_)) return true;
    return holds(seen_ages(index), query_position(query) - position_of(index));
  }

  // What to add to a token's score: -inf if it is hidden. The back end reads the caller's mask, in
  // mask.read(batch, row, head, column).
  template <class Mask>
  KVX_INLINE float term(KVX_THREAD const Mask& mask, QueryRow row, int token) const {
    return term(mask, row, token, slope_of(*rule_, row.head));
  }

  // The same, for a kernel that has the row's slope at hand.
  template <class Mask>
  KVX_INLINE float term(KVX_THREAD const Mask& mask, QueryRow row, int token, float slope) const {
    const int index = index_of(token);
    if (!sees(row.query, index)) return -INFINITY;
    float sum = 0.0f;
    const int column = mask_column(index);
    if (column >= 0) sum = mask.read(segment_->batch, mask_row(row.query), row.head, column);
    if (!penalizes_age(*rule_)) return sum * slope;
    const int64_t age = query_position(row.query) - position_of(index);
    return sum - slope * float(age < 0 ? -age : age);
  }

  // ---- Bounds: kernels do not read the tokens outside them, with or without shortcuts ----

  // The query sees no token from this one on.
  KVX_INLINE int limit(int query) const {
    // A segment of chosen blocks has one query, which is its last token.
    if (segment_->has_chosen != 0) return segment_->end;
    int end = rule_->causal != 0 ? query_index(query) + 1 : index_end();
    if (rule_->sinks == SinkPart::kOnly) end = least(end, rule_->sink_tokens);
    return unchosen_token_at(end);
  }

  // Before this token, the queries [first, last] see only the first leading_tokens().
  KVX_INLINE int window_start(int first, int last) const {
    int64_t age_end = rule_->window != 0 ? int64_t(rule_->window) : endless_age();
    if (rule_->exact == ExactPart::kOnly) age_end = least(age_end, int64_t(rule_->exact_last));
    if (age_end == endless_age() || segment_->has_chosen != 0) return 0;
    if (rule_->sinks == SinkPart::kOnly) return 0;
    int64_t earliest = query_position(first);
    for (int query = first + 1; segment_->positions != 0 && query <= last; ++query) {
      earliest = least(earliest, query_position(query));
    }
    return unchosen_token_at(least(earliest - age_end + 1, int64_t(first_placed())));
  }

  KVX_INLINE int leading_tokens() const {
    const int sinks = rule_->sinks == SinkPart::kExcept ? 0 : sink_end();
    return rule_->exact == ExactPart::kOnly ? most(sinks, segment_->exact_head) : sinks;
  }

  // The three bounds above, for the queries [first, last].
  KVX_INLINE Reach reach(int first, int last) const {
    const int end = limit(last);
    const int start = least(window_start(first, last), end);
    const int leading = least(leading_tokens(), start);
    const Reach result = {leading, start - leading, end - (start - leading)};
    return result;
  }

  // ---- Shortcuts: each may leave out tokens that it would hold for ----

  // Tokens whose term is that of the mask alone for the queries [first, last], as far as they are
  // before each one's limit.
  KVX_INLINE TokenSpan mask_only_tokens(int first, int last) const {
    TokenSpan span = {0, 0};
    if (!has_shortcuts(*rule_) || rule_->exact == ExactPart::kOnly) return span;
    if (rule_->window != 0 && segment_->has_chosen != 0) return span;
    span.end = segment_->end;
    if (rule_->window != 0) {
      int64_t latest = query_position(last);
      for (int query = first; segment_->positions != 0 && query < last; ++query) {
        latest = most(latest, query_position(query));
      }
      span.end = unchosen_token_at(first_placed());
      span.begin = unchosen_token_at(least(latest - rule_->window + 1, int64_t(first_placed())));
    }
    if (rule_->sinks == SinkPart::kExcept) span.begin = most(span.begin, sink_end());
    if (rule_->sinks == SinkPart::kOnly) {
      span.begin = 0;
      span.end = sink_end();
    }
    if (rule_->exact == ExactPart::kExcept) {
      span.begin = most(span.begin, segment_->exact_head);
      span.end = least(span.end, segment_->exact_from - segment_->gap);
    }
    return span;
  }

  // Those of them whose term is 0, as they are before the mask.
  KVX_INLINE TokenSpan plain_tokens(int first, int last) const {
    TokenSpan plain = mask_only_tokens(first, last);
    plain.end = least(plain.end, segment_->end - rule_->mask_tokens);
    return plain;
  }

  // How many leading tokens have terms that do not depend on the query, or on the tokens after
  // them. Sequences that share these, and have one `exact_head`, can attend to them together.
  KVX_INLINE int common_tokens() const {
    if (!treats_old_tokens_alike(*rule_) || segment_->gap != 0) return 0;
    int count = segment_->end - most(segment_->count, rule_->mask_tokens);
    if (rule_->exact == ExactPart::kExcept) count = least(count, segment_->exact_from);
    return most(count, 0);
  }

 private:
  template <class Number>
  KVX_INLINE static Number least(Number a, Number b) {
    return a < b ? a : b;
  }
  template <class Number>
  KVX_INLINE static Number most(Number a, Number b) {
    return a < b ? b : a;
  }

  KVX_INLINE int index_end() const { return segment_->end + segment_->gap; }
  KVX_INLINE int sink_end() const { return unchosen_token_at(rule_->sink_tokens); }

  // token_at for a segment without chosen blocks. The bounds use it, as it needs no search.
  KVX_INLINE int unchosen_token_at(int64_t index) const {
    const int64_t before_gap = least(most(index, int64_t(0)), int64_t(segment_->gap_begin));
    return int(most(index - segment_->gap, before_gap));
  }

  // Searches the rising list of chosen blocks. Metal has no lower_bound.
  KVX_INLINE int chosen_token_at(int index) const {
    if (segment_->end == 0) return 0;
    KVX_GLOBAL const int32_t* chosen = tables_.blocks + segment_->first_chosen;
    const int size = tables_.block_size;
    const int block = index / size;
    const int entries = (segment_->end - 1) / size + 1;
    int low = 0;
    int high = entries;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (chosen[middle] < block) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (low == entries) return segment_->end;
    return low * size + (chosen[low] == block ? index % size : 0);
  }

  KVX_ARGUMENT AttentionRule* rule_;
  KVX_GLOBAL const PackedSegment* segment_;
  Tables tables_;
};

}  // namespace kvx
