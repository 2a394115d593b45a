#include "base/heap.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace kvx {
namespace {

// JAX takes memory without a copy only at this alignment.
constexpr size_t kBlockAlignment = 64;
// Below this, reusing freed memory saves much time, and what the allocator keeps is little.
constexpr int64_t kLeastMappedBytes = 4 << 20;

std::shared_ptr<void> map_bytes(int64_t bytes) {
  void* const memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef __linux__
  // A fault for each small page would take longer than filling the memory does.
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [bytes](void* block) { munmap(block, bytes); }};
}

}  // namespace

std::shared_ptr<void> allocate_bytes(int64_t bytes) {
  if (bytes >= kLeastMappedBytes) return map_bytes(bytes);
  size_t space = bytes + kBlockAlignment;
  void* const block = ::operator new(space);
  void* start = block;
  std::align(kBlockAlignment, 1, start, space);
  return {start, [block](void*) { ::operator delete(block); }};
}

void return_free_heap() noexcept {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace kvx
