// Large, growable ranges of mapped memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/file.h"

namespace kvx {

// Address space whose pages take memory once they are written.
class Mapping {
 public:
  // Maps anonymous memory. Throws CacheFullError if the system refuses.
  explicit Mapping(int64_t bytes);
  // Maps a file, and grows the file to fit. Throws CacheFullError, or what File throws.
  Mapping(int64_t bytes, std::shared_ptr<File> file);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  // Grows by moving pages, which may change data(). Returns false, with the mapping as it was, on a
  // system that cannot do that.
  bool remap(int64_t bytes);
  void shrink(int64_t bytes) noexcept;
  // Readies a range that is about to be written, with huge pages where it can.
  void populate(int64_t offset, int64_t bytes) noexcept;
  // Returns the whole pages of a range to the system. They stay readable. `is_shared` says that
  // others may use the mapping.
  void discard(int64_t offset, int64_t bytes, bool is_shared) noexcept;

  // The mapping of a file uses these to have the disk read the right pages.
  bool is_resident(int64_t offset) const noexcept;
  void expect_random_reads(bool on) noexcept;
  void read_ahead(int64_t offset, int64_t bytes) noexcept;
  // Waits for the pages one by one, which the system serves fastest when they come in order.
  void read_now(int64_t offset, int64_t bytes) const noexcept;

 private:
  int64_t mapped_size(int64_t bytes) const;
  void map(int flags, int descriptor);

  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  std::shared_ptr<File> file_;
  bool expects_random_reads_ = false;
};

int64_t page_size();
// Returns the bytes of main memory and swap. Swap of no fixed size counts as much as main memory.
int64_t system_memory();

}  // namespace kvx
