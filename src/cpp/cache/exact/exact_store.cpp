#include "cache/exact/exact_store.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace kvx::core {

// Decoding stays under this, so only the copies of long chunks spill.
constexpr int64_t kLeastLimit = 16 << 20;

ExactStore::ExactStore(const Layout& layout, const CacheOptions& options) : wanted_(layout.exact) {
  std::map<std::tuple<int, int, int, Format, Format>, int> known;
  for (const LayerLayout& layer : layout.layers) {
    pool_of_.push_back(-1);
    if (!layer.has_exact_copy) continue;
    const Encoding keys{layer.keys.dim, layer.keys.exact_format()};
    const Encoding values{layer.values.dim, layer.values.exact_format()};
    const auto [entry, is_new] = known.try_emplace(
        {layer.keys.heads, layer.keys.dim, layer.values.dim, keys.format, values.format},
        static_cast<int>(pools_.size()));
    pool_of_.back() = entry->second;
    if (!is_new) continue;
    CacheOptions own{
        .layers = {{layer.keys.heads, keys, values}}, .block_size = 1, .device = options.device};
    own.spill_dir = options.spill_dir;
    own.metal_queue = options.metal_queue;
    own.spill_to_host = options.spill_to_host;
    if ((own.spill_dir || own.spill_to_host) && options.memory_limit) {
      own.memory_limit = std::max(*options.memory_limit / 4, kLeastLimit);
    }
    pools_.push_back(std::make_unique<CopyStorage>(own));
  }
}

void ExactStore::make_room(const char* operation, int layer, int64_t tokens) {
  storage(layer).make_room(operation, {&tokens, 1});
}

void ExactStore::grow_head(ExactCopy& copy) const noexcept {
  if (copy.head == copy.from) copy.head = copy.from = std::min(wanted_.first, copy.length());
}

void ExactStore::extend(int layer, ExactCopy& copy, int64_t tokens) noexcept {
  BlockAllocator& blocks = storage(layer).blocks(0);
  for (int64_t i = 0; i < tokens; ++i) copy.slots.push_back(blocks.take(kNoBlock));
  copy.attended = false;
  grow_head(copy);
}

void ExactStore::share(int layer, std::span<const int32_t> slots) noexcept {
  for (const int32_t slot : slots) storage(layer).blocks(0).share(slot);
}

void ExactStore::release(int layer, std::span<const int32_t> slots) noexcept {
  for (const int32_t slot : slots) storage(layer).blocks(0).release(slot);
}

void ExactStore::erase(int layer, ExactCopy& copy, int64_t first_entry, int64_t count) noexcept {
  release(layer, std::span(copy.slots).subspan(first_entry, count));
  copy.slots.erase(copy.slots.begin() + first_entry, copy.slots.begin() + first_entry + count);
}

void ExactStore::truncate(int layer, ExactCopy& copy, int64_t length) noexcept {
  if (pool_of_[layer] < 0 || length >= copy.length()) return;
  copy.head = std::min(copy.head, length);
  copy.from = std::min(copy.from, length);
  const int64_t kept = copy.head + length - copy.from;
  erase(layer, copy, kept, std::ssize(copy.slots) - kept);
}

void ExactStore::forget(int layer, ExactCopy& copy, int64_t start, int64_t stop) noexcept {
  if (pool_of_[layer] < 0 || start >= stop) return;
  if (stop > copy.from) {
    erase(layer, copy, copy.head, stop - copy.from);
    copy.from = stop;
  }
  if (start < copy.head) {
    erase(layer, copy, start, copy.head - start);
    copy.head = start;
  }
}

void ExactStore::shorten(int layer, ExactCopy& copy) noexcept {
  forget(layer, copy, copy.from, copy.length() - wanted_.last);
}

void ExactStore::select(int layer, ExactCopy& copy, int64_t base,
                        std::span<const int64_t> indices) noexcept {
  if (pool_of_[layer] < 0) return;
  const int64_t length = base + std::ssize(indices);
  const auto source = [&](int64_t index) {
    return index < base ? index : base + indices[index - base];
  };
  int64_t head = 0, from = length;
  while (head < std::min(wanted_.first, length) && copy.slot_of(source(head)) >= 0) ++head;
  while (from > head && copy.slot_of(source(from - 1)) >= 0) --from;
  // The kept slots rise as the old ones do, so one pass packs them.
  int64_t kept = 0, next = head > 0 ? 0 : from;
  for (int64_t entry = 0; entry < std::ssize(copy.slots); ++entry) {
    const int64_t index = entry < copy.head ? entry : copy.from + entry - copy.head;
    if (next < length && source(next) == index) {
      copy.slots[kept++] = copy.slots[entry];
      if (++next == head) next = from;
    } else {
      release(layer, {&copy.slots[entry], 1});
    }
  }
  copy.slots.resize(kept);
  copy.head = head;
  copy.from = from;
}

void ExactStore::check_process() const {
  for (const auto& pool : pools_) pool->storage.check_process();
}

void ExactStore::trim() noexcept {
  for (const auto& pool : pools_) pool->storage.trim();
}

int64_t ExactStore::release_memory(bool spill) {
  int64_t bytes = 0;
  for (const auto& pool : pools_) bytes += pool->storage.release(spill);
  return bytes;
}

void ExactStore::clear() noexcept {
  for (const auto& pool : pools_) pool->storage.clear();
}

int64_t ExactStore::used_bytes() const {
  int64_t bytes = 0;
  for (const auto& pool : pools_) bytes += pool->storage.stats().used_bytes;
  return bytes;
}

}  // namespace kvx::core
