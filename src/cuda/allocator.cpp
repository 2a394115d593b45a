#include "cuda/allocator.h"

#include <bit>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "cuda/gpu.h"

namespace kvx::cuda {
namespace {

constexpr int64_t kMostIdleBytes = 256 << 20;
// Marking all the streams of a GPU is slow, so it is done for this many allocations together.
constexpr int kRecycledTogether = 8;
// Pinned buffers have sizes that are powers of two, from this one on.
constexpr int64_t kLeastPinnedBytes = 16 << 10;
constexpr int64_t kPinnedBytesOfEachSize = 8 << 20;

// Rounds up to one of eight sizes for each power of two, so that similar requests reuse memory.
int64_t allocation_size(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 8);
  return round_up(std::max<int64_t>(bytes, 1), std::max<int64_t>(step, 512));
}

}  // namespace

Memory Allocator::allocate(int64_t wanted, StreamId stream) {
  const int64_t bytes =
      gpu_.allocates_exactly ? std::max<int64_t>(wanted, 1) : allocation_size(wanted);
  recycle_shared(stream);
  Allocation* allocation = take_idle(bytes, stream);
  if (!allocation) allocation = allocate_from_driver(bytes, stream);
  return {reinterpret_cast<uint8_t*>(allocation->address),
          [this, allocation](uint8_t*) { make_idle(*allocation); }};
}

Allocator::Allocation* Allocator::take_idle(int64_t bytes, StreamId stream) {
  const std::lock_guard lock(mutex_);
  // Looking the list up also makes it, which make_idle could not do without allocating.
  Allocation*& list = idle_[{stream, bytes}];
  Allocation* const allocation = list;
  if (allocation) {
    list = allocation->next_idle;
    idle_bytes_ -= bytes;
  }
  return allocation;
}

// Gives the stream what other streams have used and are done with. A consumer's stream may be gone
// by now, and JAX computes in another than it names, so only a mark of the whole context will do.
void Allocator::recycle_shared(StreamId stream) {
  const std::lock_guard lock(mutex_);
  if (cooling_ && !cooled_->is_reached()) return;
  while (Allocation* const allocation = cooling_) {
    Allocation*& list = idle_[{stream, allocation->bytes}];
    cooling_ = allocation->next_idle;
    allocation->stream = stream;
    allocation->next_idle = std::exchange(list, allocation);
  }
  if (count_of_many_streams_ < kRecycledTogether) return;
  if (!cooled_) cooled_.emplace(gpu_);
  if (!cooled_->try_to_record_all_streams()) return;
  cooling_ = std::exchange(idle_of_many_streams_, nullptr);
  count_of_many_streams_ = 0;
}

Allocator::Allocation* Allocator::allocate_from_driver(int64_t bytes, StreamId stream) {
  std::unique_lock lock(mutex_);
  const bool holds_too_much = idle_bytes_ + deferred_bytes_ > kMostIdleBytes;
  lock.unlock();
  if (holds_too_much) collect();
  CUdeviceptr address = 0;
  allocate_with_retry("allocate", [&] { return driver().cuMemAlloc(&address, bytes); });
  lock.lock();
  Allocation& allocation = allocations_[address];
  allocation = {.address = address, .bytes = bytes, .stream = stream};
  return &allocation;
}

void Allocator::make_idle(Allocation& allocation) noexcept {
  // In a forked child, the mutex may be held by a thread that does not exist.
  if (is_forked_child()) return;
  const std::lock_guard lock(mutex_);
  const auto found = idle_.find({allocation.stream, allocation.bytes});
  Allocation*& list = found == idle_.end() ? idle_of_many_streams_ : found->second;
  count_of_many_streams_ += found == idle_.end();
  allocation.next_idle = list;
  list = &allocation;
  idle_bytes_ += allocation.bytes;
}

void Allocator::note_use(const void* pointer, StreamId stream) noexcept {
  const std::lock_guard lock(mutex_);
  const auto next = allocations_.upper_bound(address_of(pointer));
  if (next == allocations_.begin()) return;
  Allocation& allocation = std::prev(next)->second;
  const bool contains_pointer = address_of(pointer) < allocation.address + allocation.bytes;
  if (contains_pointer && allocation.stream != stream) allocation.stream = kAnyStream;
}

void Allocator::free_or_defer(DeferredMemory* memory) noexcept {
  if (memory->can_free_now) {
    delete memory;
    return;
  }
  deferred_bytes_ += memory->bytes;
  memory->next = deferred_;
  while (!deferred_.compare_exchange_weak(memory->next, memory)) continue;
}

std::vector<Allocator::Allocation*> Allocator::take_all_idle() {
  const std::lock_guard lock(mutex_);
  std::vector<Allocation*> taken;
  taken.reserve(allocations_.size());
  const auto take_list = [&](Allocation*& list) {
    for (; list; list = list->next_idle) taken.push_back(list);
  };
  for (auto& [key, list] : idle_) take_list(list);
  take_list(idle_of_many_streams_);
  take_list(cooling_);
  count_of_many_streams_ = 0;
  idle_bytes_ = 0;
  return taken;
}

void Allocator::free_to_driver(const Allocation& allocation) {
  const CUdeviceptr address = allocation.address;
  {
    const std::lock_guard lock(mutex_);
    allocations_.erase(address);
  }
  driver().cuMemFree(address);
}

void Allocator::collect() {
  // Only what was dropped before the wait is sure to be unused after it.
  const std::vector<Allocation*> idle = take_all_idle();
  deferred_bytes_ = 0;
  DeferredMemory* deferred = deferred_.exchange(nullptr);
  const CUresult result = driver().cuCtxSynchronize();

  // If the wait has failed, everything goes back on its list.
  const bool is_unused = result == CUDA_SUCCESS;
  for (Allocation* allocation : idle) {
    if (is_unused) {
      free_to_driver(*allocation);
    } else {
      make_idle(*allocation);
    }
  }
  while (deferred) {
    DeferredMemory* const next = deferred->next;
    deferred->can_free_now = is_unused;
    free_or_defer(deferred);
    deferred = next;
  }
  check(result, "run earlier work");
}

// Reuses the oldest buffer of that size if its copy is done, or if there are too many to add one.
Allocator::PinnedBuffer Allocator::take_pinned(int64_t bytes) {
  std::unique_lock lock(mutex_);
  std::deque<PinnedBuffer>& buffers = pinned_[bytes];
  const bool oldest_is_free = !buffers.empty() && buffers.front().copied->is_reached();
  if (oldest_is_free || std::ssize(buffers) * bytes >= kPinnedBytesOfEachSize) {
    PinnedBuffer oldest = std::move(buffers.front());
    buffers.pop_front();
    lock.unlock();
    if (!oldest_is_free) oldest.copied->wait();
    return oldest;
  }
  lock.unlock();
  PinnedBuffer fresh{.data = nullptr, .bytes = bytes, .copied = std::make_unique<Event>(gpu_)};
  check(driver().cuMemHostAlloc(&fresh.data, bytes, 0), "pin memory");
  return fresh;
}

void Allocator::upload(void* to, const void* from, int64_t bytes, CUstream stream) {
  if (bytes == 0) return;
  if (bytes > kMostPinnedBytes) {
    check(driver().cuMemcpyHtoDAsync(address_of(to), from, bytes, stream), "copy to the GPU");
    check(driver().cuStreamSynchronize(stream), "copy to the GPU");
    return;
  }
  PinnedBuffer pinned = take_pinned(std::bit_ceil<uint64_t>(std::max(bytes, kLeastPinnedBytes)));
  std::memcpy(pinned.data, from, bytes);
  check(driver().cuMemcpyHtoDAsync(address_of(to), pinned.data, bytes, stream), "copy to the GPU");
  pinned.copied->record(stream);
  const std::lock_guard lock(mutex_);
  pinned_[pinned.bytes].push_back(std::move(pinned));
}

}  // namespace kvx::cuda
