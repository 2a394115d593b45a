#include "base/mapping.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/sysinfo.h>
#endif

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/message.h"

namespace kvx {
namespace {

constexpr int64_t kHugePage = 2 << 20;
[[maybe_unused]] constexpr int64_t kLeastPopulated = 128 << 10;

int64_t page_size() {
  static const int64_t size = sysconf(_SC_PAGESIZE);
  return size;
}

// Linux aligns mappings of whole huge pages, and then keeps those pages whole when they move.
int64_t mapped_size(int64_t bytes) {
  return round_up(std::max<int64_t>(bytes, 1), bytes >= kHugePage ? kHugePage : page_size());
}

// The part of [start, start + bytes) that is made of whole aligned units. Its size may be negative.
std::pair<std::byte*, int64_t> whole_units(std::byte* start, int64_t bytes, int64_t unit) {
  const int64_t skipped = -reinterpret_cast<uintptr_t>(start) & (unit - 1);
  return {start + skipped, (bytes - skipped) / unit * unit};
}

}  // namespace

void Mapping::map(int flags, int descriptor) {
  void* memory = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED) {
    fail<CacheFullError>("the system refused ", bytes_text(size_), " for a plane.",
                         " Free or truncate a sequence, or use a smaller format.");
  }
  data_ = static_cast<std::byte*>(memory);
}

Mapping::Mapping(int64_t bytes) : size_(mapped_size(bytes)) {
  map(MAP_PRIVATE | MAP_ANONYMOUS, -1);
#ifdef __linux__
  // A huge page behind the last token of every plane would waste 2 MiB on each.
  madvise(data_, size_, MADV_NOHUGEPAGE);
#endif
}

Mapping::Mapping(int64_t bytes, std::shared_ptr<File> file)
    : size_(mapped_size(bytes)), file_(std::move(file)) {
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
  if (size >= size_ || munmap(data_ + size, size_ - size) != 0) return;
  size_ = size;
  // Only the plane and this know the file, so no exported mapping loses its pages.
  if (file_.use_count() == 2 && ftruncate(file_->descriptor(), size) != 0) return;
}

void Mapping::populate([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t bytes) noexcept {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // since Linux 5.14: one call instead of a fault a page
  const auto [first, size] = whole_units(data_ + offset, bytes, kHugePage);
  // Advice on a part would split the mapping, and mremap moves only whole ones.
  if (size > 0 && madvise(data_, size_, MADV_HUGEPAGE) == 0) {
    for (int64_t at = 0; at < size; at += kHugePage) {
      *static_cast<volatile std::byte*>(first + at) = {};
    }
    madvise(data_, size_, MADV_NOHUGEPAGE);
  }
  if (bytes < kLeastPopulated) return;
  const auto [first_page, page_bytes] = whole_units(data_ + offset, bytes, page_size());
  if (page_bytes > 0) madvise(first_page, page_bytes, kPopulateWrite);
#endif
}

void Mapping::discard(int64_t offset, int64_t bytes) noexcept {
  if (file_) return;  // a hole in it might find the disk full later
  const auto [first, size] = whole_units(data_ + offset, bytes, page_size());
#ifdef __APPLE__
  if (size > 0) madvise(first, size, MADV_FREE);
#else
  if (size > 0) madvise(first, size, MADV_DONTNEED);
#endif
}

bool Mapping::is_resident(int64_t offset) const noexcept {
#ifdef __APPLE__
  char state = 0;
#else
  unsigned char state = 0;
#endif
  return mincore(data_ + offset / page_size() * page_size(), 1, &state) != 0 || state & 1;
}

void Mapping::expect_random_reads(bool on) noexcept {
  if (std::exchange(expects_random_reads_, on) == on) return;
  madvise(data_, size_, on ? MADV_RANDOM : MADV_NORMAL);
}

void Mapping::read_ahead(int64_t offset, int64_t bytes) noexcept {
  madvise(data_ + offset - offset % page_size(), bytes + offset % page_size(), MADV_WILLNEED);
}

int64_t system_memory() {
#ifdef __linux__
  if (struct sysinfo info; sysinfo(&info) == 0) {
    return (static_cast<int64_t>(info.totalram) + info.totalswap) * info.mem_unit;
  }
#endif
  // Apple's swap grows on demand, and the system kills the process that drives it far.
  const int64_t pages = sysconf(_SC_PHYS_PAGES);
  return pages > 0 ? 2 * pages * page_size() : INT64_MAX;
}

}  // namespace kvx
