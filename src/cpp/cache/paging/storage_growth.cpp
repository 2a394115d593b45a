// How a Storage makes room for more blocks: it evicts, then spills layers, then grows its planes.
#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "backend/limits.h"
#include "backend/planes.h"
#include "base/message.h"
#include "cache/paging/storage.h"

namespace kvx::core {

double Storage::bytes_of(std::span<const int64_t> counts) const {
  double bytes = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    bytes += 1.0 * counts[layer_group] * block_bytes(layer_group);
  return bytes;
}

// Returns the bytes of the blocks in memory once the layer groups use this many more blocks.
double Storage::memory_with(std::span<const int64_t> counts) const {
  double bytes = static_cast<double>(state_bytes());
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const double blocks = 1.0 * blocks_[layer_group].used() + counts[layer_group];
    bytes += blocks * block_bytes_in_memory(layer_group);
  }
  return bytes;
}

bool Storage::lacks_blocks(int layer_group, int64_t count) const {
  return count > blocks_[layer_group].capacity() - blocks_[layer_group].used();
}

bool Storage::evict_for(std::span<const int64_t> counts) {
  if (!spill_dir_ && bytes_of(counts) > hard_limit_) return true;  // evicting would not help
  // Once layers are in files, evicting is also better than making those files longer.
  const auto files_must_grow = [&] {
    for (int layer_group = 0; has_spilled() && layer_group < layer_groups(); ++layer_group) {
      if (lacks_blocks(layer_group, counts[layer_group])) return true;
    }
    return false;
  };
  while (memory_with(counts) > soft_limit_ || files_must_grow()) {
    if (!evict()) break;
  }
  return memory_with(counts) <= soft_limit_;
}

bool Storage::has_room_for(std::span<const int64_t> counts) {
  if (has_spilled()) return false;
  // Planes that grow without a wait are all held twice for a moment.
  constexpr int64_t kMostDoubledBytes = 256 << 20;
  for (int group = 0; manager_->pays_for_free_blocks() && group < std::ssize(counts); ++group) {
    const int64_t capacity = blocks_[group].capacity();
    const bool grows = blocks_[group].used() + counts[group] > capacity;
    if (grows && capacity * block_bytes(group) > kMostDoubledBytes) return false;
  }
  evict_for(counts);
  // Layers also spill after a call, for the sake of exact copies and bookkeeping.
  return memory_with(counts) <= (can_spill() ? soft_limit_ / 2 : hard_limit_);
}

// Runs `action`, and gives its errors the operation's name and the type CacheFullError.
template <class Action>
void Storage::with_named_errors(const char* operation, const Action& action) {
  try {
    action();
  } catch (const CacheFullError& error) {
    fail<CacheFullError>(operation, ": ", error.what());
  } catch (const std::system_error& error) {
    fail<CacheFullError>(operation, ": the cache holds ", bytes_text(stats().used_bytes),
                         " and cannot grow in spill_dir '", spill_dir_.value_or(""),
                         "': ", error.code().message(), ". ",
                         error.code().value() == EMFILE
                             ? "Each spilled layer keeps up to 6 files open: raise ulimit -n."
                             : "Make room there, free a sequence, or use a smaller format.");
  }
}

void Storage::make_room(const char* operation, std::span<const int64_t> counts) {
  manager_->check_ready();
  if (std::ranges::max(counts) <= 0) return;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    if (counts[layer_group] > kMaxBlocks - blocks_[layer_group].used()) refuse(operation, counts);
  }
  evict_for(counts);
  if (!can_spill() && memory_with(counts) > hard_limit_) refuse(operation, counts);
  try {
    while (has_more_to_spill() && memory_with(counts) > soft_limit_) {
      with_named_errors(operation, [this] { spill_next_layer(); });
    }
    for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
      if (lacks_blocks(layer_group, counts[layer_group]))
        grow_or_evict(operation, layer_group, counts[layer_group]);
    }
  } catch (const CacheFullError& error) {
    throw shortage(error.what(), counts);
  }
}

void Storage::promise(int64_t count) noexcept {
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    int64_t& promised = promised_blocks_[layer_group];
    promised = std::max(promised, blocks_[layer_group].used() + count);
  }
}

CacheFullError Storage::shortage(const std::string& message,
                                 std::span<const int64_t> counts) const {
  // Cache::reserve may ask for more bytes than an integer holds.
  constexpr double kMostBytes = 0x1p62;
  CacheFullError error(message);
  error.needed_bytes = static_cast<int64_t>(std::min(bytes_of(counts), kMostBytes));
  return error;
}

void Storage::refuse(const char* operation, std::span<const int64_t> counts) const {
  const std::string cause =
      memory_limit_ == hard_limit_
          ? text("memory_limit is ", bytes_text(hard_limit_), ". Raise it, free")
          : text("the device has room for ", bytes_text(hard_limit_), ". Free");
  const std::string message =
      text(operation, ": the cache holds ", bytes_text(stats().used_bytes), " and needs ",
           bytes_text(bytes_of(counts)), " more, but ", cause, " or truncate a sequence, ",
           spill_dir_ ? "" : "give a spill_dir, ", "or use a smaller format.");
  CacheFullError error = shortage(message, counts);
  if (memory_limit_ && !can_spill()) error.available_bytes = available_bytes();
  throw error;
}

// ---- Growing ----

void Storage::grow_or_evict(const char* operation, int layer_group, int64_t count) {
  try {
    with_named_errors(operation, [&] { grow(layer_group, blocks_[layer_group].used() + count); });
  } catch (const CacheFullError&) {
    while (lacks_blocks(layer_group, count)) {
      if (evict()) continue;
      if (has_spilled() && stats().used_blocks == 0) clear();  // this frees the disk
      throw;
    }
  }
}

void Storage::grow(int layer_group, int64_t needed) {
  const int64_t most =
      spill_dir_ ? kMaxBlocks : std::min(hard_limit_ / block_bytes(layer_group), kMaxBlocks);
  const int64_t capacity = blocks_[layer_group].capacity();
  int64_t spare = manager_->spare_blocks(capacity);
  // Unlike address space, spare room in a file is taken at once.
  if (spilled_block_bytes_[layer_group])
    spare = std::min(spare, std::max<int64_t>(capacity / 8, 16));
  spare = std::clamp(capacity + spare, needed, std::max(most, needed)) - needed;
  // Where even address space is short, this asks for less and less to spare.
  for (;; spare /= 4) {
    try {
      resize(layer_group, needed + spare);
      return;
    } catch (const DeviceError&) {
      throw;
    } catch (const std::runtime_error&) {
      if (spare > 0) continue;
      // Some files may have grown already, and going back frees the disk.
      if (spilled_block_bytes_[layer_group]) resize(layer_group, std::max<int64_t>(capacity, 1));
      throw;
    }
  }
}

void Storage::resize(int layer_group, int64_t count) {
  ++generation_;
  BlockAllocator& blocks = blocks_[layer_group];
  const int64_t slots = count * layout_.block_size;
  const int64_t live_slots = blocks.extent() * layout_.block_size;
  for (const int layer : layout_.layer_groups[layer_group].layers) {
    if (blocks.capacity() == 0) {
      manager_->alloc(layer, slots);
    } else {
      manager_->realloc(layer, slots, live_slots);
    }
  }
  blocks.reserve(count);
  blocks.grow(count);
  // A plane that was exported has grown by a copy, which wrote the clean blocks too.
  blocks.for_inner_clean_runs([this, layer_group](int64_t first, int64_t clean) {
    for (const int layer : layout_.layer_groups[layer_group].layers) discard(layer, first, clean);
  });
}

// ---- Spilling ----

// Spills the layers from the last to the first, and then once more for their summaries.
void Storage::spill_next_layer() {
  const int layers = static_cast<int>(layout_.layers.size());
  const int index = layers - 1 - spills_ % layers;
  const LayerLayout& layer = layout_.layers[index];
  const int64_t block_size = layout_.block_size;
  ++generation_;
  manager_->spill(index, *spill_dir_, blocks_[layer.layer_group].extent() * block_size);
  int64_t& spilled_bytes = spilled_block_bytes_[layer.layer_group];
  if (spills_ < layers) {
    spilled_bytes += layer.slot_bytes() * block_size;
  } else {
    spilled_bytes += layer.importance_bytes() * block_size + layer.summaries.block_bytes;
  }
  ++spills_;
  spilling_process_ = {};
}

bool Storage::is_in_memory(int layer, int plane) const {
  const int layers = static_cast<int>(layout_.layers.size());
  const int earlier_spills = layers - 1 - layer + (plane < kPlanes ? 0 : layers);
  return spills_ <= earlier_spills;
}

void Storage::spill_all(const char* operation) {
  while (stats().used_blocks > 0 && has_more_to_spill()) {
    with_named_errors(operation, [this] { spill_next_layer(); });
  }
}

bool Storage::try_to_spill() noexcept {
  if (!has_more_to_spill() || memory_use().used == 0) return false;
  try {
    manager_->check_ready();
    spill_next_layer();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Storage::check_process() const {
  if (!is_inherited()) return;
  fail<DeviceError>(
      "this cache spilled to files before the process was forked, and they are the",
      " parent's. Call cache.clear() here, or pass a sequence on with save and load.");
}

}  // namespace kvx::core
