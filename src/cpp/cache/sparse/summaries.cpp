#include "cache/sparse/summaries.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/message.h"

namespace kvx::core {

void check_has_summaries(const char* operation, const Layout& layout, int layer) {
  if (layout.layers[layer].summaries.count > 0) return;
  if (layout.sparse) {
    fail(operation, ": layer ", layer, " has a window, and so no anchors or importance.");
  }
  fail(operation, ": the cache keeps no anchors or importance. Build it with sparse=kvx.Sparse().");
}

void check_has_block_anchors(const char* operation, const Layout& layout, int layer) {
  check_has_summaries(operation, layout, layer);
  if (!layout.has_sketches()) return;
  fail(operation, ": with the anchor 'sketch', a cache keeps no importance and chooses no blocks.",
       " Use another anchor, or tokens_read to see how much a step read.");
}

void summarize_blocks(Storage& storage, int layer, std::span<const int32_t> blocks,
                      const Frames& frames) {
  if (storage.layout().layers[layer].summaries.count == 0) return;
  const LayerPlanes planes = storage.manager().planes(layer);
  storage.manager().summarize(
      {planes.keys, planes.summaries, blocks, frames[layer], planes.values});
}

void refresh_anchors(Storage& storage, const PagedTokens& tokens, int layer, TokenRange changed,
                     int64_t length) {
  const LayerLayout& layout = storage.layout().layers[layer];
  const int64_t block_size = storage.layout().block_size;
  const int64_t first = changed.begin / block_size;
  const int64_t end = std::min(ceil_div(changed.end, block_size), length / block_size);
  if (layout.summaries.count == 0 || changed.empty() || first >= end) return;
  const int32_t* const blocks = tokens.table(layout.layer_group).data();
  summarize_blocks(storage, layer, {blocks + first, blocks + end}, tokens.frames());
}

void zero_importance(Storage& storage, const PagedTokens& tokens, int layer, TokenRange changed) {
  const LayerLayout& layout = storage.layout().layers[layer];
  if (!layout.has_importance()) return;
  tokens.for_slot_runs(layout.layer_group, changed, [&](int64_t slot, int64_t count) {
    storage.manager().zero_importance(layer, slot, count);
  });
}

}  // namespace kvx::core
