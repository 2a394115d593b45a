// A sequence's memory, lent without a copy.
#include <algorithm>

#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {

using core::CacheState;

namespace {

// What a view's tensors own: the planes, and a hold on consecutive blocks that makes sequences
// copy those blocks before they overwrite them. It does not keep the rest of the cache alive.
struct Pin {
  Pin() = default;
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() {
    const std::shared_ptr<CacheState> alive = cache.lock();
    if (!alive) return;
    const std::lock_guard lock(alive->mutex);
    if (alive->epoch() != epoch) return;
    for (int32_t i = 0; i < blocks; ++i) alive->storage.blocks(group).release(first_block + i);
    alive->storage.trim();
  }

  std::weak_ptr<CacheState> cache;
  uint64_t epoch = 0;
  int group = 0;
  int32_t first_block = 0;
  int32_t blocks = 0;
  std::shared_ptr<const void> keys, values;
};

void check_viewable(const char* name, const RowLayout& pool, int layer) {
  if (!plain_format(info(pool.format).code_type) || pool.rotated) {
    fail("view: layer ", layer, "'s ", name, " are ", pool.rotated ? "rotated " : "",
         info(pool.format).name, ", so the stored bytes are not the values.",
         " Use read for a copy, or cache.buffers for the codes.");
  }
}

}  // namespace

KeysValues Sequence::view(int64_t layer) const {
  CacheState& cache = *state_->cache;
  const auto pin = std::make_shared<Pin>();
  const auto lock = state_->enter("view");
  const int index = cache.checked_layer("view", layer);
  check_viewable("keys", cache.layout.layers[index].keys, index);
  check_viewable("values", cache.layout.layers[index].values, index);

  const int group = cache.layout.layers[index].group;
  const core::BlockTable& table = state_->contents.tables[group];
  if (const auto [begin, end] = state_->contents.missing(group); begin < end) {
    fail("view: the window of layer ", layer, " has freed some of its tokens. Use read from token ",
         end, " on.");
  }
  const int64_t length = state_->contents.lengths[index];
  const int64_t block_size = cache.layout.block_size;
  const auto blocks = static_cast<int32_t>(ceil_div(length, block_size));
  const int32_t first_block = blocks ? table[0] : 0;
  for (int32_t i = 1; i < blocks; ++i) {
    if (table[i] - i != first_block) {
      fail("view: the sequence is not contiguous from token ", i * block_size,
           " on, because it grew beside another sequence, a fork or an earlier view.",
           " Use read for a copy, or block_table with cache.buffers.");
    }
  }

  Buffers buffers = cache.storage.buffers(index);
  KeysValues result{std::move(buffers.keys.codes), std::move(buffers.values.codes)};
  pin->keys = result.keys.owner;
  pin->values = result.values.owner;
  for (Tensor* tensor : {&result.keys, &result.values}) {
    tensor->byte_offset += first_block * block_size * tensor->strides[0] * tensor->dtype.bytes();
    tensor->shape[0] = length;
    tensor->read_only = true;
    tensor->owner = pin;
  }
  for (int32_t i = 0; i < blocks; ++i) cache.storage.blocks(group).share(first_block + i);
  pin->cache = state_->cache;
  pin->epoch = cache.epoch();
  pin->group = group;
  pin->first_block = first_block;
  pin->blocks = blocks;
  return result;
}

Tensor Sequence::block_table(int64_t layer) const {
  const auto lock = state_->enter("block_table");
  const Layout& layout = state_->cache->layout;
  const int group = layout.layers[state_->cache->checked_layer("block_table", layer)].group;
  core::BlockTable& table = state_->contents.tables[group];
  if (table.gap() == 0) return table.share();
  // The table itself leaves the freed blocks out, so that it never grows.
  Tensor spread = allocate_host({nullptr, kInt32, {table.size() + table.gap()}});
  auto* entry = std::copy_n(table.data(), layout.sink_blocks, static_cast<int32_t*>(spread.data));
  entry = std::fill_n(entry, table.gap(), core::kNoBlock);
  std::copy(table.data() + layout.sink_blocks, table.data() + table.size(), entry);
  spread.read_only = true;
  return spread;
}

}  // namespace kvx
