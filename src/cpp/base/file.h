// Reading, writing and growing files.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

namespace kvx {

// An open file. Failures are thrown as std::system_error, and no call raises SIGXFSZ.
class File {
 public:
  static constexpr size_t kMostPieces = 256;

  // Opens an existing file with the flags of open(2).
  File(const std::string& path, int flags);
  // Makes a file at a path that must not exist yet.
  static File create(const std::string& path, mode_t mode);
  // Makes an empty file with no name, so that no crash can leave it behind.
  static File nameless(const std::string& folder);
  // Makes a file that has never had a name, or returns nothing where the system cannot.
  static std::optional<File> try_nameless(const std::string& folder, mode_t mode);

  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  int descriptor() const { return descriptor_; }
  bool is_regular() const;
  int64_t size() const;
  // Has the disk set aside every byte, so that writing them through a mapping cannot fail.
  void resize(int64_t bytes);

  // Reading and writing take at most kMostPieces pieces, and change the entries of `pieces` as they
  // go. Reading past the end of the file is EIO.
  void read(int64_t offset, std::span<iovec> pieces) const;
  void write(int64_t offset, std::span<iovec> pieces);
  void read(int64_t offset, void* data, size_t bytes) const;
  void write(int64_t offset, const void* data, size_t bytes);

  // Hints that this range is complete, so that the disk can start on it.
  void start_flush(int64_t offset, int64_t bytes) noexcept;
  // Returns once the whole file is on the disk.
  void flush();

 private:
  explicit File(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
};

// Returns a path in `folder` that no other call, in this process or another, returns.
std::string temporary_path(const std::string& folder);

}  // namespace kvx
