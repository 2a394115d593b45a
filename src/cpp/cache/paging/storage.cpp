#include "cache/paging/storage.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/file.h"
#include "base/fork_safe_mutex.h"
#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::core {
namespace {

// Free blocks keep their pages up to this much plus 1/32 of the used bytes, so that steady churn
// (beams, drafts) causes no page faults.
constexpr int64_t kIdleAllowance = 8 << 20;

// Absolute, so that a later change of the working folder does not move it. Empty for the host.
std::optional<std::string> spill_place(const CacheOptions& options, const Device& device) {
  const std::optional<std::string>& folder = options.spill_dir;
  if (options.spill_to_host) {
    if (!device.shares_host_memory() && !folder) return "";
    fail("Cache: spill_to_host is set, but ",
         folder ? "so is spill_dir. Choose one."
                : "only a CUDA cache has other memory. Use spill_dir.");
  }
  if (!folder) return {};
  try {
    File::nameless(folder->empty() ? throw std::system_error(ENOENT, std::generic_category())
                                   : *folder);
  } catch (const std::system_error& error) {
    fail("Cache: spill_dir is '", *folder, "', where no file can be made: ", error.code().message(),
         ". Name a folder that you may write to.");
  }
  char absolute[PATH_MAX];
  return realpath(folder->c_str(), absolute) ? absolute : *folder;
}

}  // namespace

Storage::Storage(const Layout& layout, const CacheOptions& options, std::function<bool()> evict)
    : layout_(layout),
      device_(get_device(parse_device(options.device))),
      manager_(device_.make_manager()),
      evict_(std::move(evict)),
      memory_limit_(options.memory_limit),
      spill_dir_(spill_place(options, device_)),
      room_(std::min(memory_limit_.value_or(INT64_MAX), manager_->memory_size())),
      comfort_(memory_limit_ ? room_ : manager_->fast_memory_size() / 2),
      blocks_(layout.groups.size()),
      spilled_by_block_(layout.groups.size()) {
  int64_t least_bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    if (std::string reason; !manager_->supports(layer, reason)) fail("Cache: ", reason);
  }
  for (const LayerGroup& group : layout.groups) least_bytes += group.block_bytes;
  if (memory_limit_ && *memory_limit_ < 0) {
    fail("Cache: memory_limit is ", *memory_limit_, " but must be 0 or more bytes.");
  }
  if (memory_limit_ && !spill_dir_ && *memory_limit_ < least_bytes) {
    fail("Cache: memory_limit is ", *memory_limit_, " bytes, but one block of ", layout.block_size,
         " tokens takes ", least_bytes,
         ". Raise the limit, lower block_size, or give a spill_dir.");
  }
  if (options.metal_queue && !manager_->use_queue(options.metal_queue)) {
    fail("Cache: metal_queue is given, but device is '", options.device, "'. Use 'metal'.");
  }
  manager_->resize(layout);
}

double Storage::memory_with(std::span<const int64_t> counts) const {
  double bytes = 0;
  for (int group = 0; group < groups(); ++group) {
    bytes += (1.0 * blocks_[group].used() + counts[group]) *
             (block_bytes(group) - spilled_by_block_[group]);
  }
  return bytes;
}

bool Storage::must_grow(std::span<const int64_t> counts) const {
  for (int group = 0; group < groups(); ++group) {
    if (counts[group] > blocks_[group].capacity() - blocks_[group].used()) return true;
  }
  return false;
}

bool Storage::evict_for(std::span<const int64_t> counts) {
  double wanted = 0;
  for (int group = 0; group < groups(); ++group) wanted += 1.0 * counts[group] * block_bytes(group);
  if (!spill_dir_ && wanted > room_) return true;  // it would not help
  while ((memory_with(counts) > comfort_ || (has_spilled() && must_grow(counts))) && evict_()) {
  }
  return memory_with(counts) <= comfort_;
}

template <class Action>
void Storage::naming_errors(const char* operation, const Action& action) {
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
  for (int group = 0; group < groups(); ++group) {
    if (counts[group] > kMaxBlocks - blocks_[group].used()) refuse(operation, counts);
  }
  evict_for(counts);
  while (spill_dir_ && memory_with(counts) > comfort_) {
    naming_errors(operation, [this] { spill_next_layer(); });
  }
  if (memory_with(counts) > room_) refuse(operation, counts);
  for (int group = 0; group < groups(); ++group) {
    const BlockAllocator& blocks = blocks_[group];
    const auto is_short = [&] { return blocks.used() + counts[group] > blocks.capacity(); };
    try {
      if (is_short()) naming_errors(operation, [&] { grow(group, blocks.used() + counts[group]); });
    } catch (const CacheFullError&) {
      while (is_short() && evict_()) continue;
      if (!is_short()) continue;
      if (has_spilled() && stats().used_blocks == 0) clear();
      throw;
    }
  }
}

// From the last layer to the first, and then once more for the anchors and the importance.
void Storage::spill_next_layer() {
  const int layers = static_cast<int>(layout_.layers.size()), index = layers - 1 - spills_ % layers;
  const LayerLayout& layer = layout_.layers[index];
  const int64_t size = layout_.block_size;
  ++generation_;
  manager_->spill(index, *spill_dir_, blocks_[layer.group].extent() * size);
  spilled_by_block_[layer.group] +=
      spills_++ < layers ? layer.slot_bytes() * size
                         : layer.importance_bytes() * size + layer.summaries.block_bytes;
  forks_at_spill_ = forks_so_far();
}

void Storage::check_process() const {
  if (!has_spilled() || forks_at_spill_ == forks_so_far()) return;
  fail<DeviceError>(
      "this cache spilled to files before the process was forked, and they are the",
      " parent's. Call cache.clear() here, or pass a sequence on with save and load.");
}

void Storage::grow(int group, int64_t needed) {
  const int64_t most = spill_dir_ ? kMaxBlocks : std::min(room_ / block_bytes(group), kMaxBlocks);
  const int64_t capacity = blocks_[group].capacity();
  int64_t spare = manager_->spare_blocks(capacity);
  // Unlike address space, spare room in a file is taken at once.
  if (spilled_by_block_[group]) spare = std::min(spare, std::max<int64_t>(capacity / 8, 16));
  // Where even address space is short, ask for less.
  for (spare = std::clamp(capacity + spare, needed, std::max(most, needed)) - needed;; spare /= 4) {
    try {
      return resize(group, needed + spare);
    } catch (const std::runtime_error& error) {
      if (dynamic_cast<const DeviceError*>(&error)) throw;
      if (spare > 0) continue;
      if (spilled_by_block_[group])
        resize(group, std::max<int64_t>(capacity, 1));  // frees the disk
      throw;
    }
  }
}

void Storage::resize(int group, int64_t count) {
  ++generation_;
  BlockAllocator& blocks = blocks_[group];
  const int64_t slots = count * layout_.block_size;
  const int64_t live_slots = blocks.extent() * layout_.block_size;
  for (const int layer : layout_.groups[group].layers) {
    blocks.capacity() ? manager_->realloc(layer, slots, live_slots) : manager_->alloc(layer, slots);
  }
  blocks.reserve(count);
  blocks.grow(count);
}

void Storage::refuse(const char* operation, std::span<const int64_t> counts) const {
  double wanted = 0;
  for (int group = 0; group < groups(); ++group) {
    wanted += static_cast<double>(counts[group]) * block_bytes(group);
  }
  fail<CacheFullError>(operation, ": the cache holds ", bytes_text(stats().used_bytes),
                       " and needs ", bytes_text(wanted), " more, but ",
                       memory_limit_ == room_
                           ? text("memory_limit is ", bytes_text(room_), ". Raise it, free")
                           : text("the device has room for ", bytes_text(room_), ". Free"),
                       " or truncate a sequence, ", spill_dir_ ? "" : "give a spill_dir, ",
                       "or use a smaller format.");
}

void Storage::populate(int group, int64_t first_block, int64_t count) noexcept {
  const int64_t size = layout_.block_size;
  manager_->populate(layout_.groups[group].layers, first_block * size, count * size);
}

void Storage::move(int group, std::span<const SlotMove> moves) noexcept {
  if (!moves.empty()) manager_->move(layout_.groups[group].layers, moves);
}

void Storage::trim() noexcept {
  const Stats now = stats();
  if (has_spilled() && now.used_bytes == 0 && std::ranges::any_of(blocks_, &BlockAllocator::idle)) {
    return clear();  // the files go, and the next tokens start in memory
  }
  const int64_t in_memory = now.used_bytes - now.spilled_bytes;
  if (now.resident_bytes - in_memory <= kIdleAllowance + in_memory / 32 &&
      now.resident_bytes <= room_) {
    return;
  }
  discard_idle();
}

int64_t Storage::release(bool spill) {
  const int64_t before = stats().resident_bytes;
  stats().used_blocks > 0 ? discard_idle() : clear();
  manager_->release_workspace();
  while (spill && stats().used_blocks > 0 && spills_ < 2 * std::ssize(layout_.layers)) {
    naming_errors("release_memory", [this] { spill_next_layer(); });
  }
  return before - stats().resident_bytes;
}

void Storage::discard_idle() noexcept {
  for (int group = 0; group < groups(); ++group) {
    blocks_[group].drain_idle([this, group](int64_t first, int64_t count) {
      for (const int layer : layout_.groups[group].layers) {
        manager_->discard(layer, first * layout_.block_size, count * layout_.block_size);
      }
    });
  }
}

void Storage::clear() noexcept {
  ++generation_;
  manager_->clear();
  for (BlockAllocator& blocks : blocks_) blocks = {};
  spills_ = 0;
  std::ranges::fill(spilled_by_block_, 0);
}

Buffers Storage::buffers(int layer) const {
  manager_->synchronize();
  const int64_t blocks = blocks_[layout_.layers[layer].group].capacity();
  return manager_->buffers(layer, blocks * layout_.block_size);
}

std::optional<Tensor> Storage::copy_if_in_planes(int layer, const Tensor& tensor) const {
  const bool has_handle = has_buffer_handles(tensor.device);
  const std::optional<Tensor> view = has_handle ? host_view(tensor) : std::nullopt;
  if (has_handle && !view) return std::nullopt;
  const Tensor& memory = has_handle ? *view : tensor;
  const int64_t blocks = blocks_[layout_.layers[layer].group].capacity();
  const auto [keys, values, _] = manager_->planes(layer);
  for (const StoredRows* pool : {&keys, &values}) {
    if (may_overlap(memory, pool->codes, blocks * pool->block_stride) ||
        may_overlap(memory, pool->scales, blocks * pool->scale_block_stride * sizeof(float))) {
      manager_->synchronize();
      return copy_to(memory, memory.device);
    }
  }
  return std::nullopt;
}

Stats Storage::stats() const {
  Stats stats;
  for (int group = 0; group < groups(); ++group) {
    const BlockAllocator& blocks = blocks_[group];
    stats.used_bytes += blocks.used() * block_bytes(group);
    stats.spilled_bytes += blocks.used() * spilled_by_block_[group];
    stats.resident_bytes +=
        (blocks.used() + blocks.idle()) * (block_bytes(group) - spilled_by_block_[group]);
    stats.reserved_bytes += blocks.capacity() * block_bytes(group);
    stats.used_blocks += blocks.used();
    stats.free_blocks += blocks.capacity() - blocks.used();
  }
  return stats;
}

}  // namespace kvx::core
