#include "cache/exact/exact_store.h"

#include <algorithm>
#include <map>
#include <new>
#include <tuple>
#include <utility>

namespace kvx::core {
namespace {

// Gives up a list's spare room if that is more than its size plus `spare`, and there is memory to.
void shrink_list(std::vector<int32_t>& slots, int64_t spare) noexcept {
  if (slots.capacity() <= 2 * slots.size() + spare) return;
  try {
    slots = std::vector(slots);
  } catch (const std::bad_alloc&) {
    // The list only stays larger than it has to be.
  }
}

// The copies have no limit of their own: the cache's MemoryKeeper spills or drops them.
CacheOptions options_for_copies(const LayerLayout& layer, const CacheOptions& cache) {
  const Encoding keys{layer.keys.dim, layer.keys.exact_format()};
  const Encoding values{layer.values.dim, layer.values.exact_format()};
  return {.layers = {{layer.keys.heads, keys, values}},
          .block_size = 1,
          .device = cache.device,
          .spill_dir = cache.spill_dir,
          .spill_to_host = cache.spill_to_host};
}

}  // namespace

ExactStore::ExactStore(const Layout& layout, const CacheOptions& options, KVCacheManager& main)
    : layout_(layout), kept_(layout.exact), shape_of_layer_(layout.layers.size(), -1) {
  std::map<std::tuple<int, int, int, Format, Format>, int> known_shapes;
  for (int index = 0; index < std::ssize(layout.layers); ++index) {
    const LayerLayout& layer = layout.layers[index];
    if (!layer.has_exact_copy) continue;
    const std::tuple shape{layer.keys.heads, layer.keys.dim, layer.values.dim,
                           layer.keys.exact_format(), layer.values.exact_format()};
    const auto [entry, is_new] = known_shapes.try_emplace(shape, static_cast<int>(shapes_.size()));
    if (is_new)
      shapes_.push_back(std::make_unique<Shape>(options_for_copies(layer, options), main));
    shape_of_layer_[index] = entry->second;
    layers_.push_back(index);
  }
}

void ExactStore::add_slots(ExactCopy& copy, int layer, int64_t count) noexcept {
  for (int64_t i = 0; i < count; ++i) copy.slots_.push_back(slots_of(layer).take(kNoBlock));
  copy.was_attended_ = false;
  copy.length_at_unattended_drop_ = -1;
  // While no token lacks a copy, the run of first tokens can still grow.
  if (copy.first_end_ == copy.latest_begin_) {
    const int64_t first_end = std::min(kept_.first, copy.length());
    copy.first_end_ = first_end;
    copy.latest_begin_ = first_end;
  }
}

void ExactStore::erase_slots(ExactCopy& copy, int layer, int64_t first_entry,
                             int64_t count) noexcept {
  const auto first = copy.slots_.begin() + first_entry;
  for (const int32_t slot : std::span(first, count)) slots_of(layer).release(slot);
  copy.slots_.erase(first, first + count);
}

// Keeps only the copies that the next query needs.
void ExactStore::shorten(ExactCopies& copies, int layer) noexcept {
  const ExactCopy& copy = copies[layer];
  forget(copies, layer, {copy.latest_begin(), copy.length() - kept_.last});
}

void ExactStore::drop_surplus(ExactCopies& copies, int layer) noexcept {
  shorten(copies, layer);
  shrink_list(copies.layers_[layer].slots_, 8);
}

void ExactStore::drop_surplus_early(ExactCopies& copies, int layer) noexcept {
  ExactCopy& copy = copies.layers_[layer];
  const size_t before = copy.slots_.size();
  drop_surplus(copies, layer);
  if (!copy.was_attended_ && copy.slots_.size() < before) {
    copy.length_at_unattended_drop_ = copy.length();
  }
}

bool ExactStore::drop_all_but_kept(ExactCopies& copies) noexcept {
  bool has_dropped = false;
  for (const int layer : layers_) {
    const size_t before = copies[layer].slots().size();
    forget(copies, layer, {kept_.first, copies[layer].first_end()});
    drop_surplus(copies, layer);
    has_dropped |= copies[layer].slots().size() < before;
  }
  return has_dropped;
}

void ExactStore::prepare_append(ExactCopies& copies, int layer, int64_t count) {
  if (count > 0 && copies.long_layer_) {
    // Dropping the latest long copy now lets the new tokens have its memory.
    if (copies[*copies.long_layer_].was_attended_) drop_surplus(copies, *copies.long_layer_);
    copies.long_layer_.reset();
  }
  // The room comes after that drop, which may have shrunk this very list.
  std::vector<int32_t>& slots = copies.layers_[layer].slots_;
  shrink_list(slots, kLongAppend + 2 * count);
  const int64_t most = layout_.exact.first + layout_.exact.last + count;
  const int64_t needed = std::min(std::ssize(slots) + count, most);
  if (std::cmp_less(slots.capacity(), needed)) slots.reserve(std::min(2 * needed, most));
}

void ExactStore::make_room(const char* operation, int layer, int64_t tokens) {
  storage(layer).make_room(operation, {&tokens, 1});
}

void ExactStore::append(ExactCopies& copies, int layer, int64_t count) noexcept {
  shorten(copies, layer);
  add_slots(copies.layers_[layer], layer, count);
  if (count > kLongAppend) copies.long_layer_ = layer;
  copies.latest_append_ = count;
}

void ExactStore::note_attended(ExactCopies& copies, int layer) noexcept {
  copies.layers_[layer].was_attended_ = true;
}

void ExactStore::share(const ExactCopies& copies) noexcept {
  for (const int layer : layers_) {
    for (const int32_t slot : copies[layer].slots()) slots_of(layer).share(slot);
  }
}

void ExactStore::truncate(ExactCopies& copies, const PagedTokens& tokens) noexcept {
  for (const int layer : layers_) {
    ExactCopy& copy = copies.layers_[layer];
    const int64_t length = tokens.length(layer);
    if (length >= copy.length()) continue;
    copy.first_end_ = std::min(copy.first_end_, length);
    copy.latest_begin_ = std::min(copy.latest_begin_, length);
    const int64_t kept = copy.first_end_ + length - copy.latest_begin_;
    erase_slots(copy, layer, kept, std::ssize(copy.slots_) - kept);
    // A loop with drafts is about to need its room again.
    shrink_list(copy.slots_, length > 0 ? kLongAppend : 0);
  }
  trim();
}

void ExactStore::forget(ExactCopies& copies, int layer, TokenRange tokens) noexcept {
  if (!layout_.layers[layer].has_exact_copy || tokens.empty()) return;
  ExactCopy& copy = copies.layers_[layer];
  if (tokens.end > copy.latest_begin_) {
    erase_slots(copy, layer, copy.first_end_, tokens.end - copy.latest_begin_);
    copy.latest_begin_ = tokens.end;
  }
  if (tokens.begin < copy.first_end_) {
    erase_slots(copy, layer, tokens.begin, copy.first_end_ - tokens.begin);
    copy.first_end_ = tokens.begin;
  }
}

void ExactStore::pack(ExactCopies& copies, int64_t base,
                      std::span<const int64_t> indices) noexcept {
  for (const int layer : layers_) pack_layer(copies.layers_[layer], layer, base, indices);
}

void ExactStore::pack_layer(ExactCopy& copy, int layer, int64_t base,
                            std::span<const int64_t> indices) noexcept {
  const int64_t length = base + std::ssize(indices);
  const auto old_index = [&](int64_t index) {
    return index < base ? index : base + indices[index - base];
  };
  const int64_t most_first = std::min(kept_.first, length);
  int64_t first_end = 0;
  while (first_end < most_first && copy.has(old_index(first_end))) ++first_end;
  int64_t latest_begin = length;
  while (latest_begin > first_end && copy.has(old_index(latest_begin - 1))) --latest_begin;

  // The kept slots come in the order of the old ones, so one pass packs them.
  int64_t kept = 0;
  int64_t next_index = first_end > 0 ? 0 : latest_begin;
  for (int64_t entry = 0; entry < std::ssize(copy.slots_); ++entry) {
    const int64_t index =
        entry < copy.first_end_ ? entry : copy.latest_begin_ + entry - copy.first_end_;
    if (next_index < length && old_index(next_index) == index) {
      copy.slots_[kept] = copy.slots_[entry];
      ++kept;
      ++next_index;
      if (next_index == first_end) next_index = latest_begin;
    } else {
      slots_of(layer).release(copy.slots_[entry]);
    }
  }
  copy.slots_.resize(kept);
  shrink_list(copy.slots_, kLongAppend);
  copy.first_end_ = first_end;
  copy.latest_begin_ = latest_begin;
}

void ExactStore::take_slots(const char* operation, ExactCopies& copies, int layer,
                            ExactTokens counts, int64_t length) {
  ExactCopy& copy = copies.layers_[layer];
  const int64_t count = counts.first + counts.last;
  copy.slots_.reserve(count);
  make_room(operation, layer, count);
  copy.first_end_ = counts.first;
  copy.latest_begin_ = length - counts.last;
  add_slots(copy, layer, count);
}

// Calls body(layer, its slots) for each layer of a list.
template <class List, class Body>
void ExactStore::for_each_layer(List& list, const Body& body) const {
  for (size_t i = 0; i < layers_.size(); ++i) {
    const size_t tokens = list.size() / layers_.size();
    body(layers_[i], std::span(list).subspan(i * tokens, tokens));
  }
}

ExactSlots ExactStore::list_first(const ExactCopies& copies, TokenRange tokens) const {
  ExactSlots list;
  for (const int layer : layers_) {
    if (tokens.empty() || copies[layer].first_end() < tokens.end) return {};
    const auto slots = copies[layer].slots().subspan(tokens.begin, tokens.size());
    list.insert(list.end(), slots.begin(), slots.end());
  }
  return list;
}

ExactCopies ExactStore::from_lists(std::span<const ExactSlots* const> lists, int64_t length) const {
  ExactCopies copies(layout_);
  for (const int layer : layers_) copies.layers_[layer].latest_begin_ = length;
  for (const ExactSlots* list : lists) {
    for_each_layer(*list, [&](int layer, std::span<const int32_t> slots) {
      ExactCopy& copy = copies.layers_[layer];
      copy.slots_.insert(copy.slots_.end(), slots.begin(), slots.end());
      copy.first_end_ += std::ssize(slots);
    });
  }
  return copies;
}

ExactSlots ExactStore::take_list(const char* operation, int64_t tokens) {
  const int64_t count = tokens * std::ssize(layers_);
  ExactSlots list;
  list.reserve(count);
  // All layers may share one shape's planes.
  for (const int layer : layers_) make_room(operation, layer, count);
  for (const int layer : layers_) {
    for (int64_t i = 0; i < tokens; ++i) list.push_back(slots_of(layer).take(kNoBlock));
  }
  return list;
}

ExactSlots ExactStore::part_of_list(const ExactSlots& list, TokenRange tokens) const {
  ExactSlots part;
  for_each_layer(list, [&](int, std::span<const int32_t> slots) {
    part.insert(part.end(), slots.begin() + tokens.begin, slots.begin() + tokens.end);
  });
  return part;
}

void ExactStore::share_list(const ExactSlots& list) noexcept {
  for_each_layer(list, [this](int layer, std::span<const int32_t> slots) {
    for (const int32_t slot : slots) slots_of(layer).share(slot);
  });
}

void ExactStore::release_list(const ExactSlots& list) noexcept {
  if (list.empty()) return;
  for_each_layer(list, [this](int layer, std::span<const int32_t> slots) {
    for (const int32_t slot : slots) slots_of(layer).release(slot);
  });
}

void ExactStore::visit_slots(ExactCopies& copies, int shape, const SlotsVisitor& visit) const {
  for (const int layer : layers_) {
    if (shape_of_layer_[layer] == shape) visit(copies.layers_[layer].slots_);
  }
}

void ExactStore::visit_list(ExactSlots& list, int shape, const SlotsVisitor& visit) const {
  for_each_layer(list, [&](int layer, std::span<int32_t> slots) {
    if (shape_of_layer_[layer] == shape) visit(slots);
  });
}

void ExactStore::check_process() const {
  for (const auto& shape : shapes_) shape->storage.check_process();
}

void ExactStore::trim() noexcept {
  for (const auto& shape : shapes_) shape->storage.trim();
}

int64_t ExactStore::bytes_in_memory() const {
  int64_t bytes = 0;
  for (const auto& shape : shapes_) bytes += shape->storage.memory_use().used;
  return bytes;
}

int64_t ExactStore::used_bytes() const {
  int64_t bytes = 0;
  for (const auto& shape : shapes_) bytes += shape->storage.stats().used_bytes;
  return bytes;
}

void ExactStore::clear() noexcept {
  for (const auto& shape : shapes_) shape->storage.clear();
}

void ExactStore::forget_slots(ExactCopies& copies) noexcept {
  for (ExactCopy& copy : copies.layers_) copy = {};
}

}  // namespace kvx::core
