// A Storage's setup, its counts of memory, and how it moves blocks and gives memory back. The rest
// is in storage_growth.cpp and storage_export.cpp.
#include "cache/paging/storage.h"

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/file.h"
#include "base/message.h"

namespace kvx::core {
namespace {

// Free blocks keep their pages up to this much plus 1/32 of the used bytes, so that steady churn
// (beams, drafts) causes no page faults.
constexpr int64_t kIdleAllowance = 8 << 20;
// A holder's entry in its table, which has room for about as many again.
constexpr int64_t kTableEntryBytes = 2 * sizeof(int32_t);
// An allocation of a few hundred bytes can keep a whole page from going back to the system.
constexpr int64_t kPinnedPerLiveByte = 8;

// The result is absolute, so that a later change of the working folder does not move it.
std::string checked_spill_dir(const std::string& folder) {
  try {
    if (folder.empty()) throw std::system_error(ENOENT, std::generic_category());
    File::nameless(folder);
  } catch (const std::system_error& error) {
    fail("Cache: spill_dir is '", folder, "', where no file can be made: ", error.code().message(),
         ". Name a folder that you may write to.");
  }
  char absolute[PATH_MAX];
  return realpath(folder.c_str(), absolute) ? absolute : folder;
}

// Returns a folder, an empty string for the host's memory, or nothing if layers may not spill.
std::optional<std::string> spill_place(const CacheOptions& options, const Device& device) {
  if (options.spill_to_host) {
    if (options.spill_dir) fail("Cache: spill_to_host is set, but so is spill_dir. Choose one.");
    if (device.shares_host_memory()) {
      fail("Cache: spill_to_host is set, but only a CUDA cache has other memory. Use spill_dir.");
    }
    return "";
  }
  if (!options.spill_dir) return std::nullopt;
  return checked_spill_dir(*options.spill_dir);
}

}  // namespace

MemoryUse& MemoryUse::operator+=(const MemoryUse& other) {
  used += other.used;
  idle += other.idle;
  bookkeeping += other.bookkeeping;
  free_entries += other.free_entries;
  workspace += other.workspace;
  freed_heap += other.freed_heap;
  return *this;
}

Storage::Storage(const Layout& layout, const CacheOptions& options, KVCacheManager* main)
    : layout_(layout),
      device_(get_device(parse_device(options.device))),
      manager_(device_.make_manager()),
      memory_limit_(options.memory_limit),
      spill_dir_(spill_place(options, device_)),
      hard_limit_(std::min(memory_limit_.value_or(INT64_MAX), manager_->memory_size())),
      soft_limit_(memory_limit_ ? hard_limit_ : manager_->fast_memory_size() / 2),
      blocks_(layout.layer_groups.size()),
      spilled_block_bytes_(blocks_.size()),
      promised_blocks_(blocks_.size()),
      loans_(blocks_.size()) {
  if (layout.has_sketches() && !manager_->supports_sketches()) {
    fail("Cache: the anchor 'sketch' runs only on the CPU so far, but device is '", options.device,
         "'. Use device='cpu', or the anchor 'quest'.");
  }
  int64_t least_bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    if (std::string reason; !manager_->supports(layer, reason)) fail("Cache: ", reason);
  }
  for (const LayerGroup& layer_group : layout.layer_groups) least_bytes += layer_group.block_bytes;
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
  if (main) manager_->join(*main);
  manager_->resize(layout);
}

int64_t Storage::available_bytes() const {
  int64_t bytes = hard_limit_;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockAllocator& blocks = blocks_[layer_group];
    bytes -= (blocks.used() - blocks.evictable()) * block_bytes_in_memory(layer_group);
  }
  return std::max<int64_t>(bytes, 0);
}

std::optional<int64_t> Storage::available_tokens() const {
  if (!memory_limit_ || can_spill()) return std::nullopt;
  int64_t bytes_of_block = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    bytes_of_block += block_bytes(layer_group);
  return std::min(available_bytes() / bytes_of_block, kMaxBlocks) * layout_.block_size;
}

int64_t Storage::bookkeeping_bytes() const {
  int64_t bytes = heap_.live_bytes();
  for (const BlockAllocator& blocks : blocks_)
    bytes +=
        blocks.used() * BlockAllocator::kEntryBytes + blocks.table_entries() * kTableEntryBytes;
  // What has been freed between the small allocations of living sequences and prefixes shares their
  // pages. Only new bookkeeping can use it, so it counts until most of those are gone too.
  const int64_t freed_bytes = std::max<int64_t>(settled_bookkeeping_ - bytes, 0);
  return bytes + std::min(freed_bytes, kPinnedPerLiveByte * heap_.live_bytes());
}

void Storage::settle_bookkeeping(int64_t other_bytes) noexcept {
  // The lists that `other_bytes` counts come from the same heap as this bookkeeping. They fill its
  // gaps as they grow, and leave gaps when they are freed.
  settled_bookkeeping_ += settled_other_bytes_ - other_bytes;
  settled_other_bytes_ = other_bytes;
  settled_bookkeeping_ = bookkeeping_bytes();
}

void Storage::populate(int layer_group, int64_t first_block, int64_t count) noexcept {
  const int64_t size = layout_.block_size;
  manager_->populate(layout_.layer_groups[layer_group].layers, first_block * size, count * size);
}

void Storage::move(int layer_group, std::span<const SlotMove> moves,
                   const Frames* frames) noexcept {
  move_layers(layout_.layer_groups[layer_group].layers, moves, frames);
}

void Storage::move_layers(std::span<const int> layers, std::span<const SlotMove> moves,
                          const Frames* frames) noexcept {
  if (moves.empty()) return;
  manager_->move(layers, moves);
  for (size_t i = 0; layout_.cohort_tokens > 0 && i < layers.size(); ++i) {
    const int layer = layers[i];
    if (layout_.layers[layer].is_centred())
      manager_->move_centred(layer, moves, frames ? (*frames)[layer] : Frame{});
  }
}

void Storage::trim() noexcept {
  const Stats now = stats();
  if (has_spilled() && now.used_bytes == 0 && std::ranges::any_of(blocks_, &BlockAllocator::idle)) {
    clear();  // the files go, and the next tokens start in memory
    return;
  }
  const int64_t in_memory = now.used_bytes - now.spilled_bytes;
  const int64_t idle_bytes = now.resident_bytes - in_memory;
  if (idle_bytes > kIdleAllowance + in_memory / 32 || now.resident_bytes > hard_limit_)
    discard_idle();
}

void Storage::release_unused() noexcept {
  if (stats().used_blocks > 0) {
    discard_idle();
  } else {
    clear();
  }
  manager_->release_workspace();
  std::ranges::fill(promised_blocks_, 0);
}

void Storage::discard(int layer, int64_t first_block, int64_t count) noexcept {
  manager_->discard(layer, first_block * layout_.block_size, count * layout_.block_size);
}

void Storage::discard_idle() noexcept {
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    blocks_[layer_group].drain_idle([this, layer_group](int64_t first, int64_t count) {
      for (const int layer : layout_.layer_groups[layer_group].layers) discard(layer, first, count);
    });
  }
}

void Storage::rearrange(int layer_group, std::span<const SlotMove> moves,
                        BlockAllocator blocks) noexcept {
  const int64_t old_capacity = blocks_[layer_group].capacity();
  if (!moves.empty()) ++generation_;
  blocks_[layer_group] = std::move(blocks);
  const BlockAllocator& now = blocks_[layer_group];
  // The moves take fresh pages, so each layer gives its old ones back before the next one's turn.
  for (const int layer : layout_.layer_groups[layer_group].layers) {
    move_layers({&layer, 1}, moves, nullptr);
    now.for_inner_clean_runs(
        [this, layer](int64_t first, int64_t count) { discard(layer, first, count); });
    discard(layer, now.known(), old_capacity - now.known());
  }
  fit_planes(layer_group);
}

void Storage::fit_planes(int layer_group) noexcept {
  const int64_t capacity = blocks_[layer_group].capacity();
  if (free_block_bytes(layer_group) == 0 || capacity == 0 || is_inherited()) return;
  try {
    resize(layer_group, capacity);
  } catch (const std::exception&) {
    // Some planes only stay larger than they have to be.
  }
}

void Storage::clear() noexcept {
  ++generation_;
  manager_->clear();
  for (BlockAllocator& blocks : blocks_) blocks = {};
  for (std::weak_ptr<const void>& loan : loans_) loan.reset();
  spills_ = 0;
  std::ranges::fill(spilled_block_bytes_, 0);
  std::ranges::fill(promised_blocks_, 0);
}

Stats Storage::stats() const {
  Stats stats;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockAllocator& blocks = blocks_[layer_group];
    stats.used_bytes += blocks.used() * block_bytes(layer_group);
    stats.spilled_bytes += blocks.used() * spilled_block_bytes_[layer_group];
    stats.resident_bytes += (blocks.used() + blocks.idle()) * block_bytes_in_memory(layer_group);
    stats.reserved_bytes += blocks.capacity() * block_bytes(layer_group);
    stats.used_blocks += blocks.used();
    stats.free_blocks += blocks.capacity() - blocks.used();
  }
  return stats;
}

MemoryUse Storage::memory_use() const {
  MemoryUse use{.used = state_bytes(),
                .bookkeeping = bookkeeping_bytes(),
                .workspace = manager_->workspace_bytes(),
                .freed_heap = heap_.freed_bytes()};
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockAllocator& blocks = blocks_[layer_group];
    use.used += blocks.used() * block_bytes_in_memory(layer_group);
    use.idle += blocks.idle() * block_bytes_in_memory(layer_group);
    use.free_entries += (blocks.known() - blocks.used()) * BlockAllocator::kEntryBytes;
  }
  return use;
}

}  // namespace kvx::core
