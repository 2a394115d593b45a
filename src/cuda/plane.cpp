#include "cuda/plane.h"

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "cuda/work.h"

namespace kvx::cuda {

// A range of addresses has room for this many times what it first holds.
constexpr int64_t kHeadroom = 64;
// A range that a plane has outgrown is freed at once, with a wait, if it is larger than this.
constexpr int64_t kMostLingeringBytes = 16 << 20;

// Physical memory, which several ranges may map.
struct Pages {
  Pages(Gpu& gpu, int64_t size) : bytes(size) {
    const CUmemAllocationProp properties = memory_properties(gpu);
    gpu.allocator.allocate_with_retry(
        "grow the cache", [&] { return driver().cuMemCreate(&handle, bytes, &properties, 0); });
  }
  Pages(const Pages&) = delete;
  ~Pages() { driver().cuMemRelease(handle); }

  const int64_t bytes;
  CUmemGenericAllocationHandle handle = 0;
};

CUmemAllocationProp memory_properties(const Gpu& gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu.handle;
  return properties;
}

// A plane's addresses, of which the first `bytes` have memory. They are either a plain allocation
// or a virtual range with pages mapped at its start.
struct Plane::Range final : DeferredMemory {
  ~Range() override {
    if (!is_virtual()) {
      if (address) driver().cuMemFree(address);
      return;
    }
    CUdeviceptr at = address;
    for (const auto& pages : mapped) {
      driver().cuMemUnmap(at, pages->bytes);
      at += pages->bytes;
    }
    driver().cuMemAddressFree(address, reserved_bytes);
  }

  bool is_virtual() const { return reserved_bytes > 0; }

  void allocate_plain(Gpu& gpu, int64_t size) {
    gpu.allocator.allocate_with_retry("grow the cache",
                                      [&] { return driver().cuMemAlloc(&address, size); });
    bytes = size;
  }

  // Makes the range virtual, unless the system has too few addresses to give.
  void try_to_reserve(const Gpu& gpu, int64_t least) {
    const int64_t most = round_up(std::max(gpu.memory_bytes, least), gpu.granularity);
    for (const int64_t size : {std::min(kHeadroom * least, most), least}) {
      if (driver().cuMemAddressReserve(&address, size, gpu.granularity, 0, 0) == CUDA_SUCCESS) {
        reserved_bytes = size;
        return;
      }
    }
    address = 0;
  }

  void append(const Gpu& gpu, std::shared_ptr<const Pages> pages) {
    // The list grows first, so that nothing can fail once the pages are mapped and accessible.
    if (mapped.size() == mapped.capacity()) mapped.reserve(2 * mapped.size() + 1);
    const CUdeviceptr end = address + bytes;
    check(driver().cuMemMap(end, pages->bytes, 0, pages->handle, 0), "grow the cache");
    const CUmemAccessDesc access{.location = memory_properties(gpu).location,
                                 .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult result = driver().cuMemSetAccess(end, pages->bytes, &access, 1);
    if (result != CUDA_SUCCESS) driver().cuMemUnmap(end, pages->bytes);
    check(result, "grow the cache");
    bytes += pages->bytes;
    mapped.push_back(std::move(pages));
  }

  void append_new_pages(Gpu& gpu, int64_t total_bytes) {
    append(gpu, std::make_shared<Pages>(gpu, total_bytes - bytes));
  }

  CUdeviceptr address = 0;
  int64_t reserved_bytes = 0;
  std::vector<std::shared_ptr<const Pages>> mapped;
  bool was_shared = false;
};

std::byte* Plane::data() const {
  return range_ ? reinterpret_cast<std::byte*>(range_->address) : nullptr;
}

std::shared_ptr<const void> Plane::share() const {
  if (range_) range_->was_shared = true;
  return range_;
}

void Plane::clear(PendingWork pending) noexcept {
  if (range_) range_->can_free_now = pending == PendingWork::kNone && !range_->was_shared;
  range_.reset();
}

void Plane::grow(Work& work, int64_t rows, int64_t live_rows) {
  const int64_t needed = rows * row_bytes_;
  const int64_t old_bytes = range_ ? range_->bytes : 0;
  if (needed <= old_bytes) return;
  Gpu& gpu = work.gpu;
  const bool fills_a_page = gpu.granularity && needed >= gpu.granularity;
  const int64_t rounded = fills_a_page ? round_up(needed, gpu.granularity) : needed;
  if (range_ && rounded <= range_->reserved_bytes) {
    range_->append_new_pages(gpu, rounded);
    return;
  }

  std::shared_ptr<Range> larger = gpu.allocator.make_deferred<Range>();
  if (fills_a_page) larger->try_to_reserve(gpu, rounded);
  const bool reuses_pages = range_ && range_->is_virtual() && larger->is_virtual();
  if (reuses_pages) {
    for (const auto& pages : range_->mapped) larger->append(gpu, pages);
  }
  if (larger->is_virtual()) {
    larger->append_new_pages(gpu, rounded);
  } else {
    larger->allocate_plain(gpu, needed);
  }
  if (range_ && !reuses_pages && live_rows > 0) {
    const int64_t live_bytes = live_rows * row_bytes_;
    check(driver().cuMemcpyDtoDAsync(larger->address, range_->address, live_bytes, work.stream),
          "grow the cache");
  }
  range_ = std::move(larger);
  if (old_bytes > kMostLingeringBytes) gpu.allocator.collect();
}

}  // namespace kvx::cuda
