// Keeping a layer's summaries, its anchors and importance, in step with its keys. The functions
// that change them do nothing on a layer that has none.
#pragma once

#include <span>

#include "cache/paging/paged_tokens.h"
#include "cache/paging/storage.h"

namespace kvx::core {

// Throws unless the layer has summaries of any kind.
void check_has_summaries(const char* operation, const Layout& layout, int layer);
// Throws unless it has importance, and anchors that stand for whole blocks.
void check_has_block_anchors(const char* operation, const Layout& layout, int layer);

// Makes the anchors of full blocks.
void summarize_blocks(Storage& storage, int layer, std::span<const int32_t> blocks,
                      const Frames& frames);
// Does so for those that hold any of the `changed` tokens, in a layer of `length` tokens.
void refresh_anchors(Storage& storage, const PagedTokens& tokens, int layer, TokenRange changed,
                     int64_t length);
void zero_importance(Storage& storage, const PagedTokens& tokens, int layer, TokenRange changed);

}  // namespace kvx::core
