#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/file.h"

namespace kvx {

// Address space whose pages take memory once they are written.
class Mapping {
 public:
  // Throws CacheFullError if the system refuses.
  explicit Mapping(int64_t bytes);
  // Of a file, which this grows to fit. It also throws what File does.
  Mapping(int64_t bytes, std::shared_ptr<File> file);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  // Grows by moving pages, which may change data(). False, and no change, where that cannot be
  // done.
  bool remap(int64_t bytes);
  void shrink(int64_t bytes) noexcept;
  // Readies a range that is about to be written, with huge pages where it can.
  void populate(int64_t offset, int64_t bytes) noexcept;
  // Returns the whole pages of a range to the system. They stay readable.
  void discard(int64_t offset, int64_t bytes) noexcept;

  // For a file's pages.
  bool is_resident(int64_t offset) const noexcept;
  void expect_random_reads(bool on) noexcept;
  void read_ahead(int64_t offset, int64_t bytes) noexcept;

 private:
  void map(int flags, int descriptor);

  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  std::shared_ptr<File> file_;
  bool expects_random_reads_ = false;
};

// Main memory and swap together, in bytes. Swap of no fixed size counts as much as main memory.
int64_t system_memory();

}  // namespace kvx
