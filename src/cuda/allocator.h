// A GPU's short-lived memory. Any thread may drop memory at any time, also during a graph capture
// or at exit, so dropping it never calls the driver.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/marks.h"

namespace kvx::cuda {

using Memory = std::shared_ptr<uint8_t>;
// The driver's number for a stream, which is unique for the life of the process.
using StreamId = unsigned long long;
inline constexpr StreamId kAnyStream = ~StreamId{0};

// The base of an object whose destructor frees memory that kernels may still be using. See
// Allocator::make_deferred.
struct DeferredMemory {
  virtual ~DeferredMemory() = default;

  int64_t bytes = 0;
  // An owner that knows the memory to be unused sets this, and drops it in the GPU's context.
  bool can_free_now = false;
  DeferredMemory* next = nullptr;  // in the allocator's list
};

class Allocator {
 public:
  // A larger upload waits for its stream.
  static constexpr int64_t kMostPinnedBytes = 1 << 20;

  explicit Allocator(Gpu& gpu) : gpu_(gpu) {}

  // Dropped memory serves the same stream again at once, as the stream orders its uses. Memory that
  // another stream has used waits until the GPU has done all the work that it had by then.
  Memory allocate(int64_t bytes, StreamId stream);
  // Notes that a stream uses the memory at `pointer`, if that memory is from `allocate`.
  void note_use(const void* pointer, StreamId stream) noexcept;

  // Makes a DeferredMemory that outlives its last owner, until the next `collect` destroys it.
  template <class T>
  std::shared_ptr<T> make_deferred() {
    return {new T, [this](DeferredMemory* memory) { free_or_defer(memory); }};
  }
  bool has_deferred_memory() const { return deferred_ != nullptr; }

  // Waits for the GPU, and gives all dropped memory back to the driver. This function and the next
  // two need the GPU's context.
  void collect();
  // Checks the CUresult of allocate(), which is run again after `collect` if memory was short.
  template <class Allocate>
  void allocate_with_retry(const char* action, const Allocate& allocate) {
    CUresult result = allocate();
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      collect();
      result = allocate();
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY) ++shortages_;
    check(result, action);
  }
  // How often that has failed for lack of memory.
  int64_t shortages() const { return shortages_; }
  // The host's bytes may change once this returns. A small copy does not wait for the stream.
  void upload(void* to, const void* from, int64_t bytes, CUstream stream);

 private:
  struct Allocation {
    CUdeviceptr address;
    int64_t bytes;
    StreamId stream;  // the only one that has used it, or kAnyStream
    Allocation* next_idle = nullptr;
  };
  // Page-locked host memory, from which the GPU copies while the host goes on.
  struct PinnedBuffer {
    void* data;
    int64_t bytes;
    std::unique_ptr<Event> copied;
  };

  Allocation* take_idle(int64_t bytes, StreamId stream);
  void recycle_shared(StreamId stream);
  Allocation* allocate_from_driver(int64_t bytes, StreamId stream);
  void make_idle(Allocation& allocation) noexcept;
  std::vector<Allocation*> take_all_idle();
  void free_to_driver(const Allocation& allocation);
  void free_or_defer(DeferredMemory* memory) noexcept;
  PinnedBuffer take_pinned(int64_t bytes);

  Gpu& gpu_;
  std::mutex mutex_;
  std::map<CUdeviceptr, Allocation> allocations_;
  // The idle allocations are in linked lists, so that dropping one allocates nothing.
  std::map<std::pair<StreamId, int64_t>, Allocation*> idle_;  // by stream and size
  Allocation* idle_of_many_streams_ = nullptr;
  int count_of_many_streams_ = 0;
  // Such allocations wait here until the GPU has reached `cooled_`.
  Allocation* cooling_ = nullptr;
  std::optional<Event> cooled_;
  std::atomic<int64_t> shortages_ = 0;
  int64_t idle_bytes_ = 0;
  std::map<int64_t, std::deque<PinnedBuffer>> pinned_;  // by size, and oldest first
  // These two need no lock, so that a forked child can drop memory too.
  std::atomic<DeferredMemory*> deferred_ = nullptr;
  std::atomic<int64_t> deferred_bytes_ = 0;
};

}  // namespace kvx::cuda
