// One plane in a GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cuda/driver.h"

namespace kvx::cuda {

struct Gpu;
class Work;

// Describes the GPU's ordinary memory to the driver's calls on virtual memory.
CUmemAllocationProp memory_properties(const Gpu& gpu);

// Whether the caller has waited for the cache's kernels, and is in the GPU's context.
enum class PendingWork { kNone, kUnknown };

// A growable array of rows. A plane whose rows have 0 bytes is absent.
//
// Once it is as large as a page of virtual memory, it grows by mapping more pages after its end. If
// its range of addresses runs out, the same pages are mapped into a larger one. Until then, and on
// a GPU without virtual memory, it grows by a copy.
class Plane {
 public:
  explicit Plane(int64_t row_bytes) : row_bytes_(row_bytes) {}

  std::byte* data() const;
  // Returns an owner that keeps data() valid, even after the plane has moved or gone.
  std::shared_ptr<const void> share() const;
  int64_t row_bytes() const { return row_bytes_; }

  // The first `live_rows` rows keep their contents, also if this throws.
  void grow(Work& work, int64_t rows, int64_t live_rows);
  // Frees the memory at once if no work is pending and it was never shared, and else later.
  void clear(PendingWork pending) noexcept;

 private:
  struct Range;

  int64_t row_bytes_;
  std::shared_ptr<Range> range_;
};

}  // namespace kvx::cuda
