#include <sys/mman.h>

#include <array>
#include <cstring>
#include <memory>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kPage = 4096;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
int64_t& used(int gpu) { return counts()["bytes on " + std::to_string(gpu)]; }

// Physical memory. `data` is only there to be mapped again.
struct Pages {
  Pages(int own, size_t size)
      : gpu(own),
        bytes(size),
        data(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) {
    require(data != MAP_FAILED, "no memory");
    std::memset(data, kPoison, bytes);
    mprotect(data, bytes, PROT_NONE);
    used(gpu) += bytes;
  }
  ~Pages() {
    munmap(data, bytes);
    used(gpu) -= bytes;
  }

  const int gpu;
  const size_t bytes;
  void* const data;
};

struct Region {
  int gpu;  // -1 until access is allowed
  size_t bytes;
  std::shared_ptr<Pages> pages;  // null for a plain allocation
};

auto& regions = *new std::map<CUdeviceptr, Region>;
auto& ranges = *new std::map<CUdeviceptr, size_t>;
int open_gpu = -1;

// A protection key for each GPU hides its memory with no system call. Not every CPU has them.
const auto keys = [] {
  std::array<int, std::size(kGpus)> all;
  for (int& key : all) key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return all;
}();
const bool has_keys = keys.back() >= 0;

void put_under_key(int gpu, void* start, size_t bytes) {
  if (!has_keys) return;
  require(!pkey_mprotect(start, bytes, PROT_READ | PROT_WRITE, keys[gpu]), "no memory");
}

bool has_room(int gpu, size_t bytes) { return bytes <= memory_bytes() - used(gpu); }

}  // namespace

size_t memory_bytes() {
  static const char* const given = std::getenv("KVX_EMULATOR_MEMORY");
  return given ? std::strtoull(given, nullptr, 10) : size_t{2} << 30;
}

// It ends as close before an unreadable page as the alignment of 256 allows.
CUresult allocate(int gpu, size_t bytes, CUdeviceptr* address) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (!has_room(gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  const size_t whole = round_up(bytes, kPage);
  void* const start =
      mmap(nullptr, whole + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "no memory");
  std::memset(start, kPoison, whole);
  mprotect(start, whole + kPage, PROT_NONE);
  put_under_key(gpu, start, whole);
  *address = reinterpret_cast<CUdeviceptr>(start) + whole - round_up(bytes, 256);
  regions[*address] = {gpu, bytes, nullptr};
  used(gpu) += bytes;
  return CUDA_SUCCESS;
}

void free(CUdeviceptr address) {
  const auto region = regions.find(address);
  require(region != regions.end() && !region->second.pages, "cuMemFree of no allocation");
  munmap(pointer(address / kPage * kPage), round_up(region->second.bytes, kPage) + kPage);
  used(region->second.gpu) -= region->second.bytes;
  regions.erase(region);
}

CUresult reserve_range(size_t bytes, CUdeviceptr* address) {
  require(bytes > 0 && bytes % kGranularity == 0, "a range is no multiple of the granularity");
  void* const start =
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  ranges[*address = reinterpret_cast<CUdeviceptr>(start)] = bytes;
  return CUDA_SUCCESS;
}

void free_range(CUdeviceptr address, size_t bytes) {
  const auto inside = regions.lower_bound(address);
  require(ranges[address] == bytes, "cuMemAddressFree of no range");
  require(inside == regions.end() || inside->first >= address + bytes,
          "a freed range is still mapped");
  ranges.erase(address);
  munmap(pointer(address), bytes);
}

CUresult create_pages(int gpu, size_t bytes, CUmemGenericAllocationHandle* handle) {
  require(kGpus[gpu].has_virtual_memory, "this GPU has no virtual memory");
  require(bytes > 0 && bytes % kGranularity == 0, "pages are no multiple of the granularity");
  if (!has_room(gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle =
      reinterpret_cast<uintptr_t>(new std::shared_ptr<Pages>(std::make_shared<Pages>(gpu, bytes)));
  return CUDA_SUCCESS;
}

void release_pages(CUmemGenericAllocationHandle handle) {
  delete reinterpret_cast<std::shared_ptr<Pages>*>(handle);
}

void map_pages(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle) {
  const auto& pages = *reinterpret_cast<std::shared_ptr<Pages>*>(handle);
  auto range = ranges.upper_bound(address);
  require(range != ranges.begin(), "pages are mapped outside a range");
  --range;
  require(bytes == pages->bytes && address + bytes <= range->first + range->second &&
              (address - range->first) % kGranularity == 0 && !regions.contains(address),
          "pages do not fit where they are mapped");
  require(
      mremap(pages->data, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, pointer(address)) != MAP_FAILED,
      "no memory");
  regions[address] = {-1, bytes, pages};
}

void allow_access(int gpu, CUdeviceptr address, size_t bytes) {
  require(regions.contains(address) && regions[address].bytes == bytes, "access to no mapping");
  regions[address].gpu = gpu;
  put_under_key(gpu, pointer(address), bytes);
}

void unmap_pages(CUdeviceptr address, size_t bytes) {
  require(regions.contains(address) && regions[address].bytes == bytes, "cuMemUnmap of no mapping");
  mmap(pointer(address), bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE,
       -1, 0);
  regions.erase(address);
}

void open_memory(int gpu) {
  if (has_keys) {
    for (int i = 0; i < std::ssize(keys); ++i)
      pkey_set(keys[i], i == gpu ? 0 : PKEY_DISABLE_ACCESS);
    return;
  }
  if (gpu == open_gpu) return;
  for (const auto& [address, region] : regions) {
    if (region.gpu < 0 || (region.gpu != gpu && region.gpu != open_gpu)) continue;
    mprotect(pointer(address / kPage * kPage), round_up(region.bytes, kPage),
             region.gpu == gpu ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
  open_gpu = gpu;
}

void require_device_range(int gpu, CUdeviceptr address, size_t bytes) {
  for (const CUdeviceptr end = address + bytes; address < end;) {
    auto after = regions.upper_bound(address);
    require(after != regions.begin(), "a copy leaves the GPU's memory");
    const auto& [start, region] = *--after;
    require(region.gpu == gpu && address < start + region.bytes, "a copy leaves the GPU's memory");
    address = start + region.bytes;
  }
}

}  // namespace emulator
