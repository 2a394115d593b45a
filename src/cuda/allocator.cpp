#include "cuda/allocator.h"

#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/limits.h"
#include "cuda/gpu.h"

namespace kvx::cuda {
namespace {

constexpr int64_t kMostIdleBytes = 256 << 20;
constexpr int64_t kMostPinnedBytes = 1 << 20;  // in one copy
constexpr int64_t kPinnedBytesOfEachSize = 8 << 20;

// Eight sizes for each power of two.
int64_t block_bytes(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 8);
  return round_up(std::max<int64_t>(bytes, 1), std::max<int64_t>(step, 512));
}

}  // namespace

Memory Allocator::allocate(int64_t wanted, StreamId stream) {
  const int64_t bytes = block_bytes(wanted);
  std::unique_lock<std::mutex> lock(mutex_);
  Block*& first = idle_[{stream, bytes}];
  Block* block = first;
  if (block) {
    first = block->next_idle;
    idle_bytes_ -= bytes;
  } else {
    const bool is_wasteful = idle_bytes_ + buried_bytes_ > kMostIdleBytes;
    lock.unlock();
    if (is_wasteful) collect();
    CUdeviceptr address = 0;
    insist("allocate", [&] { return driver().cuMemAlloc(&address, bytes); });
    lock.lock();
    block = &(blocks_[address] = {bytes, stream, nullptr, address});
  }
  lock.unlock();
  return {reinterpret_cast<uint8_t*>(block->address), [this, block](uint8_t*) { release(*block); }};
}

void Allocator::release(Block& block) noexcept {
  if (is_forked_child()) return;  // the mutex may be held for good
  const std::lock_guard lock(mutex_);
  const auto list = idle_.find({block.stream, block.bytes});
  block.next_idle = std::exchange(list == idle_.end() ? shared_idle_ : list->second, &block);
  idle_bytes_ += block.bytes;
}

void Allocator::note_use(const void* pointer, StreamId stream) noexcept {
  const std::lock_guard lock(mutex_);
  auto after = blocks_.upper_bound(address_of(pointer));
  if (after == blocks_.begin()) return;
  Block& block = (--after)->second;
  if (address_of(pointer) < block.address + block.bytes && block.stream != stream) {
    block.stream = kAnyStream;
  }
}

void Allocator::bury(Remains* dead) noexcept {
  if (dead->is_unused) return delete dead;
  buried_bytes_ += dead->bytes;
  dead->next = remains_;
  while (!remains_.compare_exchange_weak(dead->next, dead)) continue;
}

void Allocator::collect() {
  std::vector<Block*> unused;
  {
    const std::lock_guard lock(mutex_);
    unused.reserve(blocks_.size());
    const auto drain = [&](Block*& first) {
      while (first) unused.push_back(std::exchange(first, first->next_idle));
    };
    for (auto& [_, first] : idle_) drain(first);
    drain(shared_idle_);
    idle_bytes_ = 0;
  }
  buried_bytes_ = 0;
  Remains* dead = remains_.exchange(nullptr);
  const CUresult waited = driver().cuCtxSynchronize();
  for (Block* block : unused) {
    if (waited != CUDA_SUCCESS) {
      release(*block);
      continue;
    }
    const CUdeviceptr address = block->address;
    std::unique_lock lock(mutex_);
    blocks_.erase(address);
    lock.unlock();
    driver().cuMemFree(address);
  }
  while (Remains* const own = dead) {
    dead = own->next;
    own->is_unused = waited == CUDA_SUCCESS;
    bury(own);
  }
  check(waited, "run earlier work");
}

Allocator::Pinned Allocator::take_pinned(int64_t bytes) {
  std::unique_lock<std::mutex> lock(mutex_);
  std::deque<Pinned>& ring = pinned_[bytes];
  const bool is_free = !ring.empty() && ring.front().copied->is_reached();
  if (is_free || std::ssize(ring) * bytes >= kPinnedBytesOfEachSize) {
    Pinned oldest = std::move(ring.front());
    ring.pop_front();
    lock.unlock();
    if (!is_free) oldest.copied->wait();
    return oldest;
  }
  lock.unlock();
  Pinned fresh{nullptr, bytes, std::make_unique<Event>(gpu_)};
  check(driver().cuMemHostAlloc(&fresh.data, bytes, 0), "pin memory");
  return fresh;
}

void Allocator::upload(void* to, const void* from, int64_t bytes, CUstream stream) {
  if (bytes == 0) return;
  if (bytes > kMostPinnedBytes) {
    check(driver().cuMemcpyHtoDAsync(address_of(to), from, bytes, stream), "copy to the GPU");
    return check(driver().cuStreamSynchronize(stream), "copy to the GPU");
  }
  Pinned pinned = take_pinned(std::bit_ceil<uint64_t>(std::max<int64_t>(bytes, 16 << 10)));
  std::memcpy(pinned.data, from, bytes);
  check(driver().cuMemcpyHtoDAsync(address_of(to), pinned.data, bytes, stream), "copy to the GPU");
  pinned.copied->record(stream);
  const std::lock_guard lock(mutex_);
  pinned_[pinned.bytes].push_back(std::move(pinned));
}

}  // namespace kvx::cuda
