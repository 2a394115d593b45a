#include "core/limits.h"
#include "core/message.h"
#include "core/state.h"
#include "core/step.h"
#include "kvx/cache.h"

namespace kvx {

using core::CacheState;
using core::Contents;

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
    for (int32_t i = 0; i < blocks; ++i) alive->storage.blocks().release(first_block + i);
    alive->storage.trim();
  }

  std::weak_ptr<CacheState> cache;
  uint64_t epoch = 0;
  int32_t first_block = 0;
  int32_t blocks = 0;
  std::shared_ptr<const void> keys, values;
};

void check_viewable(const char* name, const PoolLayout& pool, int layer) {
  if (!plain_format(info(pool.format).code_type) || pool.rotated) {
    fail("view: layer ", layer, "'s ", name, " are ", pool.rotated ? "rotated " : "",
         info(pool.format).name, ", so the stored bytes are not the values.",
         " Use read for a copy, or cache.buffers for the codes.");
  }
}

}  // namespace

Sequence::Sequence(std::shared_ptr<CacheState> cache)
    : state_(std::make_shared<core::SequenceState>(std::move(cache))) {}

void Sequence::append(int64_t layer, const Tensor& k, const Tensor& v) {
  core::SequenceState* const self = state_.get();
  core::LayerStep("append", *self->cache, layer, {&self, 1}, false, {}).append(k, v);
}

Attention Sequence::attend(int64_t layer, const Tensor& q, const AttendOptions& options) {
  core::SequenceState* const self = state_.get();
  return core::LayerStep("attend", *self->cache, layer, {&self, 1}, false, {}).attend(q, options);
}

KeysValues Sequence::read(int64_t layer, int64_t start, std::optional<int64_t> stop,
                          DType dtype) const {
  CacheState& cache = *state_->cache;
  const std::lock_guard lock(cache.mutex);
  state_->check_live("read");
  const int index = cache.checked_layer("read", layer);
  const int64_t length = state_->contents.lengths[index];
  const int64_t end = stop.value_or(length);
  if (start < 0 || start > end || end > length) {
    fail<std::out_of_range>("read: start is ", start, " and stop is ", end, ", but layer ", layer,
                            " holds ", length, " tokens. Keep 0 <= start <= stop <= ", length, ".");
  }
  if (!plain_format(dtype)) {
    fail<TypeError>("read: dtype is ", dtype.name(), " but must be float32, float16 or bfloat16.");
  }
  KVCacheManager& manager = cache.storage.manager();
  const auto [keys, values] = manager.pools(index);
  KeysValues result{manager.allocate({nullptr, dtype, {end - start, keys.heads, keys.dim}}),
                    manager.allocate({nullptr, dtype, {end - start, values.heads, values.dim}})};
  const Segment segment{state_->contents.table.data(), end, end - start, 0, 0};
  manager.gather(
      {keys, values, core::as_rows(result.keys), core::as_rows(result.values), {&segment, 1}});
  manager.synchronize();
  return result;
}

KeysValues Sequence::view(int64_t layer) const {
  CacheState& cache = *state_->cache;
  const auto pin = std::make_shared<Pin>();
  const std::lock_guard lock(cache.mutex);
  state_->check_live("view");
  const int index = cache.checked_layer("view", layer);
  check_viewable("keys", cache.layout.layers[index].keys, index);
  check_viewable("values", cache.layout.layers[index].values, index);

  const core::BlockTable& table = state_->contents.table;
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
  for (int32_t i = 0; i < blocks; ++i) cache.storage.blocks().share(first_block + i);
  pin->cache = state_->cache;
  pin->epoch = cache.epoch();
  pin->first_block = first_block;
  pin->blocks = blocks;
  return result;
}

Tensor Sequence::block_table(int64_t layer) const {
  CacheState& cache = *state_->cache;
  const std::lock_guard lock(cache.mutex);
  state_->check_live("block_table");
  cache.checked_layer("block_table", layer);
  return state_->contents.table.share();
}

void Sequence::truncate(int64_t length) {
  const std::lock_guard lock(state_->cache->mutex);
  state_->check_live("truncate");
  const int64_t held = state_->contents.length();
  if (length < 0 || length > held) {
    fail("truncate: the new length is ", length, " but must be from 0 to ", held,
         ", the number of tokens that every layer holds.");
  }
  state_->cache->truncate(state_->contents, length);
}

Sequence Sequence::fork() const {
  Sequence child(state_->cache);
  const std::lock_guard lock(state_->cache->mutex);
  state_->check_between_steps("fork");
  child.state_->contents = CacheState::copy_of(state_->contents);
  state_->cache->hold(child.state_->contents);
  return child;
}

void Sequence::free() {
  CacheState& cache = *state_->cache;
  const std::lock_guard lock(cache.mutex);
  if (state_->freed) return;
  cache.truncate(state_->contents, 0);
  cache.sequences.erase(state_->entry);
  state_->freed = true;
}

int64_t Sequence::length() const {
  const std::lock_guard lock(state_->cache->mutex);
  state_->check_live("len");
  return state_->contents.length();
}

int64_t Sequence::length(int64_t layer) const {
  const std::lock_guard lock(state_->cache->mutex);
  state_->check_live("length");
  return state_->contents.lengths[state_->cache->checked_layer("length", layer)];
}

}  // namespace kvx
