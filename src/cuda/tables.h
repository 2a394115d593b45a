// Segments and their block tables, on their way to the GPU.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "backend/packing.h"
#include "cuda/work.h"

namespace kvx::cuda {

// Remembers the latest uploads. All the layers of a step have the same tables, so most send
// nothing.
class Uploads {
 public:
  // The copy must not be written. It lasts for the next kKept - 1 calls, and the work they launch.
  const void* send(Work& work, std::span<const std::byte> bytes);
  Tables send(Work& work, std::span<const Segment> segments, int64_t block_size);

 private:
  static constexpr int kKept = 8;
  struct Entry {
    std::vector<std::byte> bytes;
    Memory copy;
    StreamId stream = kAnyStream;
  };

  std::array<Entry, kKept> entries_;  // the latest first
  PackedTables packed_;
};

}  // namespace kvx::cuda
