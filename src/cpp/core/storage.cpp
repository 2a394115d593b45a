#include "core/storage.h"

#include <algorithm>

#include "core/limits.h"
#include "core/message.h"

namespace kvx::core {
namespace {

// Free blocks keep their pages up to this much plus 1/32 of the used bytes, so that steady churn
// (beams, drafts) causes no page faults.
constexpr int64_t kIdleAllowance = 8 << 20;

}  // namespace

Storage::Storage(const Layout& layout, const CacheOptions& options)
    : layout_(layout), manager_(make_manager(options.device)), memory_limit_(options.memory_limit) {
  for (const LayerLayout& layer : layout.layers) {
    if (std::string reason; !manager_->supports(layer, reason)) fail("Cache: ", reason);
    block_bytes_ += layer.slot_bytes() * layout.block_size;
  }
  if (memory_limit_ && *memory_limit_ < block_bytes_) {
    fail("Cache: memory_limit is ", *memory_limit_, " bytes, but one block of ", layout.block_size,
         " tokens takes ", block_bytes_, ". Raise the limit or lower block_size.");
  }
  const int64_t room = std::min(memory_limit_.value_or(INT64_MAX), manager_->memory_size());
  max_blocks_ = std::min(room / block_bytes_, kMaxBlocks);
  manager_->resize(layout);
}

void Storage::make_room(const char* operation, int64_t count) {
  if (count > max_blocks_ - blocks_.used()) refuse(operation, count);
  const int64_t needed = blocks_.used() + count;
  if (needed <= blocks_.capacity()) return;
  // Doubling reserves only address space. Where even that is short, ask for less.
  for (int64_t spare = std::clamp(2 * blocks_.capacity(), needed, max_blocks_) - needed;;
       spare /= 4) {
    try {
      return grow(needed + spare);
    } catch (const CacheFullError& error) {
      if (spare == 0) fail<CacheFullError>(operation, ": ", error.what());
    }
  }
}

void Storage::grow(int64_t blocks) {
  ++generation_;
  const int64_t slots = blocks * layout_.block_size;
  const int64_t live_slots = blocks_.extent() * layout_.block_size;
  for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) {
    if (blocks_.capacity() == 0) {
      manager_->alloc(layer, slots);
    } else {
      manager_->realloc(layer, slots, live_slots);
    }
  }
  blocks_.reserve(blocks);
  blocks_.grow(blocks);
}

void Storage::refuse(const char* operation, int64_t count) const {
  const double block_bytes = static_cast<double>(block_bytes_);
  const bool limited = memory_limit_ && *memory_limit_ / block_bytes_ == max_blocks_;
  fail<CacheFullError>(
      operation, ": the cache holds ", bytes_text(blocks_.used() * block_bytes), " and needs ",
      bytes_text(count * block_bytes), " more, but ",
      limited ? text("memory_limit is ", bytes_text(*memory_limit_), ". Raise it, free")
              : text("the device has room for ", bytes_text(max_blocks_ * block_bytes), ". Free"),
      " or truncate a sequence, or use a smaller format.");
}

void Storage::populate(int64_t first_block, int64_t count) noexcept {
  for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) {
    manager_->populate(layer, first_block * layout_.block_size, count * layout_.block_size);
  }
}

void Storage::move(std::span<const SlotMove> moves) noexcept {
  if (moves.empty()) return;
  for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) manager_->move(layer, moves);
}

void Storage::trim() noexcept {
  const int64_t allowance = kIdleAllowance / block_bytes_ + blocks_.used() / 32;
  if (blocks_.idle() <= allowance) return;
  blocks_.drain_idle([this](int64_t first, int64_t count) {
    for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) {
      manager_->discard(layer, first * layout_.block_size, count * layout_.block_size);
    }
  });
}

void Storage::clear() noexcept {
  ++generation_;
  manager_->clear();
  blocks_ = {};
}

Buffers Storage::buffers(int layer) const {
  manager_->synchronize();
  return manager_->buffers(layer, blocks_.capacity() * layout_.block_size);
}

Stats Storage::stats() const {
  return {.used_bytes = blocks_.used() * block_bytes_,
          .resident_bytes = (blocks_.used() + blocks_.idle()) * block_bytes_,
          .reserved_bytes = blocks_.capacity() * block_bytes_,
          .used_blocks = blocks_.used(),
          .free_blocks = blocks_.capacity() - blocks_.used()};
}

}  // namespace kvx::core
