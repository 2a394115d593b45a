#include "base/mapping.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/sysinfo.h>
#endif

#include <algorithm>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/message.h"

namespace kvx {
namespace {

constexpr int64_t kHugePage = 2 << 20;

// Returns the part of [start, start + bytes) that is made of whole, aligned pages of that size.
std::span<std::byte> whole_pages(std::byte* start, int64_t bytes, int64_t page_bytes) {
  const int64_t skipped = -reinterpret_cast<uintptr_t>(start) & (page_bytes - 1);
  const int64_t pages = (bytes - skipped) / page_bytes;
  if (pages <= 0) return {};
  return {start + skipped, static_cast<size_t>(pages * page_bytes)};
}

}  // namespace

int64_t page_size() {
  static const int64_t size = sysconf(_SC_PAGESIZE);
  return size;
}

// Linux aligns mappings of whole huge pages, and then keeps those pages whole when they move. A
// file is not rounded so, as all of it takes room on the disk.
int64_t Mapping::mapped_size(int64_t bytes) const {
  const int64_t unit = bytes >= kHugePage && !file_ ? kHugePage : page_size();
  return round_up(std::max<int64_t>(bytes, 1), unit);
}

void Mapping::map(int flags, int descriptor) {
  void* memory = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED) {
    fail<CacheFullError>("the system refused ", bytes_text(size_), " for a plane.",
                         " Free or truncate a sequence, or use a smaller format.");
  }
  data_ = static_cast<std::byte*>(memory);
}

Mapping::Mapping(int64_t bytes) {
  size_ = mapped_size(bytes);
  map(MAP_PRIVATE | MAP_ANONYMOUS, -1);
#ifdef __linux__
  // A huge page at the end of the written part would waste up to 2 MiB in every mapping.
  madvise(data_, size_, MADV_NOHUGEPAGE);
#endif
}

Mapping::Mapping(int64_t bytes, std::shared_ptr<File> file) : file_(std::move(file)) {
  size_ = mapped_size(bytes);
  if (file_->size() < size_) file_->resize(size_);
  map(MAP_SHARED, file_->descriptor());
}

Mapping::~Mapping() { munmap(data_, size_); }

bool Mapping::remap([[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  const int64_t size = mapped_size(bytes);
  if (file_ && file_->size() < size) file_->resize(size);
  void* memory = mremap(data_, size_, size, MREMAP_MAYMOVE);
  if (memory == MAP_FAILED) return false;
  data_ = static_cast<std::byte*>(memory);
  size_ = size;
  return true;
#else
  return false;
#endif
}

void Mapping::shrink(int64_t bytes) noexcept {
  const int64_t size = mapped_size(bytes);
  if (size >= size_) return;
  if (munmap(data_ + size, size_ - size) != 0) return;
  size_ = size;
  // This mapping and its maker own the file. Any third owner is a mapping that needs the pages.
  if (file_.use_count() != 2) return;
  // A failure only leaves the file larger than it has to be.
  [[maybe_unused]] const int result = ftruncate(file_->descriptor(), size);
}

void Mapping::populate([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t bytes) noexcept {
#ifdef __linux__
  const std::span<std::byte> huge_pages = whole_pages(data_ + offset, bytes, kHugePage);
  // The advice covers the whole mapping, since advice on a part would split it and stop mremap.
  if (!huge_pages.empty() && madvise(data_, size_, MADV_HUGEPAGE) == 0) {
    for (size_t at = 0; at < huge_pages.size(); at += kHugePage) {
      *static_cast<volatile std::byte*>(&huge_pages[at]) = {};
    }
    madvise(data_, size_, MADV_NOHUGEPAGE);
  }
  // MADV_POPULATE_WRITE, from Linux 5.14 on, takes one call instead of a fault for each page.
  constexpr int kPopulateWrite = 23;
  constexpr int64_t kLeastPopulatedBytes = 128 << 10;
  if (bytes < kLeastPopulatedBytes) return;
  const std::span<std::byte> pages = whole_pages(data_ + offset, bytes, page_size());
  if (!pages.empty()) madvise(pages.data(), pages.size(), kPopulateWrite);
#endif
}

void Mapping::discard(int64_t offset, int64_t bytes, [[maybe_unused]] bool is_shared) noexcept {
  // A file keeps its pages, as the disk might be full by the time that a hole is written again.
  if (file_) return;
  const std::span<std::byte> pages = whole_pages(data_ + offset, bytes, page_size());
  if (pages.empty()) return;
#ifdef __APPLE__
  // MADV_FREE leaves the pages in the footprint by which iOS judges an app. But fresh pages would
  // not reach a Metal buffer that someone has made of the old ones.
  if (is_shared) {
    madvise(pages.data(), pages.size(), MADV_FREE);
  } else {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, flags, -1, 0);
  }
#else
  madvise(pages.data(), pages.size(), MADV_DONTNEED);
#endif
}

bool Mapping::is_resident(int64_t offset) const noexcept {
#ifdef __APPLE__
  char state = 0;
#else
  unsigned char state = 0;
#endif
  std::byte* const page = data_ + (offset - offset % page_size());
  const bool is_unknown = mincore(page, 1, &state) != 0;
  return is_unknown || (state & 1);
}

void Mapping::expect_random_reads(bool on) noexcept {
  if (expects_random_reads_ == on) return;
  expects_random_reads_ = on;
  madvise(data_, size_, on ? MADV_RANDOM : MADV_NORMAL);
}

void Mapping::read_ahead(int64_t offset, int64_t bytes) noexcept {
  // Linux cuts a request off at the device's read-ahead size, which by default is this.
  constexpr int64_t kMostBytes = 128 << 10;
  const int64_t end = offset + bytes;
  for (int64_t at = offset - offset % page_size(); at < end; at += kMostBytes) {
    madvise(data_ + at, std::min(kMostBytes, end - at), MADV_WILLNEED);
  }
}

void Mapping::read_now(int64_t offset, int64_t bytes) const noexcept {
  const volatile std::byte* const pages = data_;
  for (int64_t at = offset; at < offset + bytes; at += page_size()) {
    [[maybe_unused]] const std::byte touched = pages[at];
  }
}

int64_t system_memory() {
#ifdef __linux__
  struct sysinfo info;
  if (sysinfo(&info) == 0) {
    return (static_cast<int64_t>(info.totalram) + info.totalswap) * info.mem_unit;
  }
#endif
  // Apple's swap grows on demand, and the system kills a process that uses much of it.
  const int64_t pages = sysconf(_SC_PHYS_PAGES);
  return pages > 0 ? 2 * pages * page_size() : INT64_MAX;
}

}  // namespace kvx
