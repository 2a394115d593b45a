#include "core/storage.h"

#include <algorithm>

#include "core/devices.h"
#include "core/host_tensor.h"
#include "core/limits.h"
#include "core/message.h"

namespace kvx::core {
namespace {

// Free blocks keep their pages up to this much plus 1/32 of the used bytes, so that steady churn
// (beams, drafts) causes no page faults.
constexpr int64_t kIdleAllowance = 8 << 20;

}  // namespace

Storage::Storage(const Layout& layout, const CacheOptions& options)
    : layout_(layout),
      manager_(make_manager(parse_device(options.device))),
      memory_limit_(options.memory_limit),
      room_(std::min(memory_limit_.value_or(INT64_MAX), manager_->memory_size())),
      blocks_(layout.groups.size()) {
  int64_t least_bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    if (std::string reason; !manager_->supports(layer, reason)) fail("Cache: ", reason);
    least_bytes += layer.slot_bytes() * layout.block_size;
  }
  if (memory_limit_ && *memory_limit_ < least_bytes) {
    fail("Cache: memory_limit is ", *memory_limit_, " bytes, but one block of ", layout.block_size,
         " tokens takes ", least_bytes, ". Raise the limit or lower block_size.");
  }
  manager_->resize(layout);
}

void Storage::make_room(const char* operation, std::span<const int64_t> counts) {
  int64_t room = room_;
  for (int group = 0; group < groups(); ++group) {
    const int64_t most = std::min(room / block_bytes(group), kMaxBlocks);
    if (counts[group] > most - blocks_[group].used()) refuse(operation, counts);
    room -= (blocks_[group].used() + counts[group]) * block_bytes(group);
  }
  for (int group = 0; group < groups(); ++group) {
    const int64_t needed = blocks_[group].used() + counts[group];
    if (needed > blocks_[group].capacity()) grow(operation, group, needed);
  }
}

void Storage::grow(const char* operation, int group, int64_t needed) {
  const int64_t most = std::min(room_ / block_bytes(group), kMaxBlocks);
  const int64_t capacity = blocks_[group].capacity();
  const int64_t wanted = std::clamp(capacity + manager_->spare_blocks(capacity), needed, most);
  // Where even address space is short, ask for less.
  for (int64_t spare = wanted - needed;; spare /= 4) {
    try {
      return resize(group, needed + spare);
    } catch (const CacheFullError& error) {
      if (spare == 0) fail<CacheFullError>(operation, ": ", error.what());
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
                       " or truncate a sequence, or use a smaller format.");
}

void Storage::populate(int group, int64_t first_block, int64_t count) noexcept {
  for (const int layer : layout_.groups[group].layers) {
    manager_->populate(layer, first_block * layout_.block_size, count * layout_.block_size);
  }
}

void Storage::move(int group, std::span<const SlotMove> moves) noexcept {
  if (!moves.empty()) manager_->move(layout_.groups[group].layers, moves);
}

void Storage::trim() noexcept {
  const Stats now = stats();
  const int64_t idle_bytes = now.resident_bytes - now.used_bytes;
  if (idle_bytes <= kIdleAllowance + now.used_bytes / 32 && now.resident_bytes <= room_) return;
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
}

Buffers Storage::buffers(int layer) const {
  manager_->synchronize();
  const int64_t blocks = blocks_[layout_.layers[layer].group].capacity();
  return manager_->buffers(layer, blocks * layout_.block_size);
}

std::optional<Tensor> Storage::copy_if_in_planes(int layer, const Tensor& tensor) const {
  const bool on_host = tensor.device.device_type == kDLCPU;
  const std::optional<Tensor> view = on_host ? std::nullopt : host_view(tensor);
  if (!on_host && !view) return std::nullopt;
  const Tensor& memory = on_host ? tensor : *view;
  const int64_t blocks = blocks_[layout_.layers[layer].group].capacity();
  const auto [keys, values] = manager_->pools(layer);
  for (const Pool* pool : {&keys, &values}) {
    if (may_overlap(memory, pool->codes, blocks * pool->block_stride) ||
        may_overlap(memory, pool->scales, blocks * pool->scale_block_stride * sizeof(float))) {
      manager_->synchronize();
      return clone_host(memory);
    }
  }
  return std::nullopt;
}

Stats Storage::stats() const {
  Stats stats;
  for (int group = 0; group < groups(); ++group) {
    const BlockAllocator& blocks = blocks_[group];
    stats.used_bytes += blocks.used() * block_bytes(group);
    stats.resident_bytes += (blocks.used() + blocks.idle()) * block_bytes(group);
    stats.reserved_bytes += blocks.capacity() * block_bytes(group);
    stats.used_blocks += blocks.used();
    stats.free_blocks += blocks.capacity() - blocks.used();
  }
  return stats;
}

}  // namespace kvx::core
