#include "cuda/plane.h"

#include <algorithm>
#include <vector>

#include "backend/limits.h"
#include "cuda/work.h"

namespace kvx::cuda {

// A range has room for this many times what it first holds.
constexpr int64_t kHeadroom = 64;

// Physical memory, which several ranges may map.
struct Pages {
  Pages(Gpu& gpu, int64_t size) : bytes(size) {
    const CUmemAllocationProp properties = memory_properties(gpu);
    gpu.allocator.insist("grow the cache",
                         [&] { return driver().cuMemCreate(&handle, bytes, &properties, 0); });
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

struct Plane::Range final : Remains {
  ~Range() override {
    if (!reserved) {
      if (address) driver().cuMemFree(address);
      return;
    }
    CUdeviceptr at = address;
    for (const auto& pages : mapped) {
      driver().cuMemUnmap(at, pages->bytes);
      at += pages->bytes;
    }
    driver().cuMemAddressFree(address, reserved);
  }

  // False if the system has no such address space to give.
  bool reserve(const Gpu& gpu, int64_t least) {
    const int64_t most = round_up(std::max(gpu.memory_bytes, least), gpu.granularity);
    for (const int64_t size : {std::min(kHeadroom * least, most), least}) {
      if (driver().cuMemAddressReserve(&address, size, gpu.granularity, 0, 0) != CUDA_SUCCESS)
        continue;
      reserved = size;
      return true;
    }
    address = 0;
    return false;
  }

  void map(const Gpu& gpu, std::shared_ptr<const Pages> pages) {
    if (mapped.size() == mapped.capacity()) mapped.reserve(2 * mapped.size() + 1);
    const CUdeviceptr end = address + bytes;
    check(driver().cuMemMap(end, pages->bytes, 0, pages->handle, 0), "grow the cache");
    const CUmemAccessDesc access{memory_properties(gpu).location,
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult result = driver().cuMemSetAccess(end, pages->bytes, &access, 1);
    if (result != CUDA_SUCCESS) driver().cuMemUnmap(end, pages->bytes);
    check(result, "grow the cache");
    bytes += pages->bytes;
    mapped.push_back(std::move(pages));
  }

  CUdeviceptr address = 0;
  bool was_shared = false;
  int64_t reserved = 0;  // 0 for a plain allocation
  std::vector<std::shared_ptr<const Pages>> mapped;
};

std::byte* Plane::data() const {
  return range_ ? reinterpret_cast<std::byte*>(range_->address) : nullptr;
}

std::shared_ptr<const void> Plane::share() const {
  if (range_) range_->was_shared = true;
  return range_;
}

void Plane::clear(bool is_done) noexcept {
  if (range_) range_->is_unused = is_done && !range_->was_shared;
  range_.reset();
}

void Plane::grow(Work& work, int64_t slots, int64_t live_slots) {
  const int64_t needed = slots * slot_bytes_;
  if (needed <= (range_ ? range_->bytes : 0)) return;
  Gpu& gpu = work.gpu;
  const bool is_large = gpu.granularity && needed >= gpu.granularity;
  const int64_t whole = is_large ? round_up(needed, gpu.granularity) : needed;
  std::shared_ptr<Range> range = range_;
  bool copies = false;
  if (!range || whole > range->reserved) {
    range = gpu.allocator.make_lasting<Range>();
    const bool is_virtual = is_large && range->reserve(gpu, whole);
    copies = range_ && !(is_virtual && range_->reserved);
    if (!is_virtual) {
      gpu.allocator.insist("grow the cache",
                           [&] { return driver().cuMemAlloc(&range->address, needed); });
      range->bytes = needed;
    }
    for (size_t i = 0; range_ && !copies && i < range_->mapped.size(); ++i) {
      range->map(gpu, range_->mapped[i]);
    }
  }
  if (range->reserved) range->map(gpu, std::make_shared<Pages>(gpu, whole - range->bytes));
  if (copies && live_slots > 0) {
    check(driver().cuMemcpyDtoDAsync(range->address, range_->address, live_slots * slot_bytes_,
                                     work.stream),
          "grow the cache");
  }
  // The old range holds its pages, so it must not linger.
  const bool leaves_much = range_ && range != range_ && range_->bytes > (16 << 20);
  range_ = std::move(range);
  if (leaves_much) gpu.allocator.collect();
}

}  // namespace kvx::cuda
