// The options of an attention call that decide which tokens a query sees, and their scores.
#pragma once

#include <cstdint>

namespace kvx {

// Of the tokens that are exact for a query, a job sees all, only those, or all but those.
enum class ExactPart : int32_t { kNone, kOnly, kExcept };

// Every kernel gets this struct whole. Each field has 4 bytes, and 0 turns its option off.
struct AttentionRule {
  float scale;
  float softcap;
  int32_t causal;
  int32_t window;
  int32_t sink_tokens;
  // The mask's sizes. It is aligned with each segment's last query and last token.
  int32_t mask_queries;
  int32_t mask_tokens;
  ExactPart exact;
  int32_t exact_last;  // how many of a query's latest tokens count as exact
};

}  // namespace kvx
