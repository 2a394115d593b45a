// The calls that export a sequence's memory without a copy.
#include "base/arithmetic.h"
#include "base/message.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {
namespace {

struct ViewedBlocks final : core::Releasable {
  void release() noexcept override { cache->unpin(blocks); }

  core::CacheState* cache = nullptr;
  core::PinnedBlocks blocks;
};

// What a view's tensors own: the planes, and a hold on their blocks that makes sequences copy those
// blocks before they overwrite them. It does not keep the rest of the cache alive.
struct ViewOwner {
  ViewOwner() = default;
  ViewOwner(const ViewOwner&) = delete;
  ViewOwner& operator=(const ViewOwner&) = delete;
  ~ViewOwner() {
    // The planes go first, as a spill file cannot shrink while it is exported.
    key_plane.reset();
    value_plane.reset();
    const std::shared_ptr<core::CacheState> live_cache = cache.lock();
    if (live_cache) live_cache->cache_lock().drop(std::move(viewed));
  }

  std::weak_ptr<core::CacheState> cache;
  std::unique_ptr<ViewedBlocks> viewed = std::make_unique<ViewedBlocks>();
  std::shared_ptr<const void> key_plane;
  std::shared_ptr<const void> value_plane;
};

void check_viewable(const char* name, const RowLayout& rows, int layer) {
  if (!plain_format(info(rows.format).code_type) || rows.rotated) {
    fail("view: layer ", layer, "'s ", name, " are ", rows.rotated ? "rotated " : "",
         info(rows.format).name, ", so the stored bytes are not the values.",
         " Use read for a copy, or cache.buffers for the codes.");
  }
}

void check_contiguous(const core::BlockTable& table, int32_t blocks, int64_t block_size) {
  for (int32_t i = 1; i < blocks; ++i) {
    if (table[i] - i == table[0]) continue;
    fail("view: the sequence is not contiguous from token ", i * block_size,
         " on, because it grew beside another sequence, a fork or an earlier view.",
         " Use read for a copy, or block_table with cache.buffers.");
  }
}

}  // namespace

KeysValues Sequence::view(int64_t given_layer) const {
  // The owner comes before the lock, as its destructor tries to take that too.
  const auto owner = std::make_shared<ViewOwner>();
  const auto lock = state_->enter("view");
  core::CacheState& cache = state_->cache();
  const core::PagedTokens& tokens = state_->contents().tokens;
  const int layer = cache.checked_layer("view", given_layer);
  const LayerLayout& layout = cache.layout().layers[layer];
  check_viewable("keys", layout.keys, layer);
  check_viewable("values", layout.values, layer);
  if (const core::TokenRange missing = tokens.missing(layout.layer_group); !missing.empty()) {
    fail("view: the window of layer ", layer, " has freed some of its tokens. Use read from token ",
         missing.end, " on.");
  }
  const int64_t block_size = cache.layout().block_size;
  const auto blocks = static_cast<int32_t>(ceil_div(tokens.length(layer), block_size));
  check_contiguous(tokens.table(layout.layer_group), blocks, block_size);

  Buffers buffers = cache.storage().buffers(layer);
  KeysValues result{std::move(buffers.keys.codes), std::move(buffers.values.codes)};
  owner->cache = state_->shared_cache();
  owner->viewed->cache = &cache;
  owner->viewed->blocks = cache.pager().pin(tokens, layout.layer_group, blocks);
  owner->key_plane = result.keys.owner;
  owner->value_plane = result.values.owner;
  const int64_t first_slot = owner->viewed->blocks.first * block_size;
  for (Tensor* tensor : {&result.keys, &result.values}) {
    tensor->byte_offset += first_slot * tensor->strides[0] * tensor->dtype.bytes();
    tensor->shape[0] = tokens.length(layer);
    tensor->read_only = true;
    tensor->owner = owner;
  }
  return result;
}

Tensor Sequence::block_table(int64_t layer) const {
  const auto lock = state_->enter("block_table");
  const core::CacheState& cache = state_->cache();
  const int layer_group =
      cache.layout().layers[cache.checked_layer("block_table", layer)].layer_group;
  return state_->contents().tokens.export_table(layer_group);
}

}  // namespace kvx
