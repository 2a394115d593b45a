#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace kvx {

// An open file. Every call throws std::system_error, and none raises SIGXFSZ.
class File {
 public:
  File(const std::string& path, int flags);
  // An empty file with no name, so that no crash can leave it behind.
  static File nameless(const std::string& folder);

  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  int descriptor() const { return descriptor_; }
  bool is_regular() const;
  int64_t size() const;
  // The disk sets aside every byte, so that writing them through a mapping cannot fail.
  void resize(int64_t bytes);

  // These use up `pieces`, of which there are at most kMostPieces. Reading past the end is EIO.
  void read(int64_t offset, std::span<iovec> pieces) const;
  void write(int64_t offset, std::span<iovec> pieces);
  void read(int64_t offset, void* data, size_t bytes) const;
  void write(int64_t offset, const void* data, size_t bytes);
  static constexpr size_t kMostPieces = 256;

  // Hints that this range is complete, so that the disk can start on it.
  void start_flush(int64_t offset, int64_t bytes) noexcept;
  // Returns once all is on the disk.
  void flush();

 private:
  friend class Replacement;
  explicit File(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
};

// A file that takes the place of `path` whole, or not at all.
class Replacement {
 public:
  explicit Replacement(const std::string& path);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  File& file() { return file_; }
  void commit();

 private:
  std::string path_, folder_;
  std::string own_path_;  // empty while it has no name
  File file_{-1};
};

}  // namespace kvx
