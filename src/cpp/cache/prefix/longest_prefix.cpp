#include "cache/prefix/longest_prefix.h"

#include <algorithm>
#include <vector>

#include "base/message.h"

namespace kvx::core {

void check_publishable(const Contents& contents, TokenIds tokens) {
  contents.tokens.check_between_steps("publish");
  if (const std::optional<int64_t> first_edited = contents.history.first_edited()) {
    fail("publish: keep or write has changed the sequence from token ", *first_edited,
         " on, so it is not what the model computes. Publish before such edits.");
  }
  if (contents.sparse.has_written_anchors()) {
    fail("publish: write_anchors has changed the sequence. Call rebuild_anchors() first.");
  }
  const int64_t length = contents.tokens.reserved_length();
  if (std::ssize(tokens) > length) {
    fail("publish: tokens has ", tokens.size(), " ids but the sequence holds ", length,
         " tokens. Pass the ids of its first tokens: tokens[:len(seq)].");
  }
}

PrefixBlocks longest_prefix(const Layout& layout, int64_t tokens, int64_t known_blocks,
                            const std::function<bool(int, int64_t)>& is_known) {
  const int64_t block_size = layout.block_size;
  const int layer_groups = static_cast<int>(layout.layer_groups.size());
  const int64_t most_blocks = std::min(known_blocks, (tokens - 1) / block_size);
  PrefixBlocks best{0, std::vector<int64_t>(layer_groups)};
  // For each layer group, where the run of known blocks that ends at `blocks` starts.
  std::vector<int64_t> run_starts(layer_groups);
  for (int64_t blocks = 1; blocks <= most_blocks; ++blocks) {
    if (!is_known(exact_part(layout), blocks - 1)) return best;
    const int64_t length = blocks * block_size;
    bool is_usable = true;
    for (int layer_group = 0; layer_group < layer_groups; ++layer_group) {
      if (!is_known(layer_group, blocks - 1)) run_starts[layer_group] = blocks;
      if (run_starts[layer_group] == 0) continue;
      // Only a window can do without a block, and never without one of the sink tokens'.
      const int64_t window = layout.layer_groups[layer_group].window;
      if (!window || run_starts[layer_group] <= layout.sink_blocks) return best;
      if (run_starts[layer_group] * block_size + window > length) is_usable = false;
    }
    if (!is_usable) continue;
    best.blocks = blocks;
    for (int layer_group = 0; layer_group < layer_groups; ++layer_group) {
      const int64_t window = layout.layer_groups[layer_group].window;
      const int64_t first_wanted =
          window ? (length - layout.max_rollback - window) / block_size : 0;
      best.first_blocks[layer_group] =
          std::max({run_starts[layer_group], first_wanted, std::min(layout.sink_blocks, blocks)});
    }
  }
  return best;
}

}  // namespace kvx::core
