#include "base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/message.h"
#include "base/system_call.h"

namespace kvx {
namespace {

struct stat status_of(int descriptor) {
  struct stat status;
  checked_system_call([&] { return fstat(descriptor, &status); });
  return status;
}

// Past the limit on file sizes, the system would end the process with a signal.
void check_size_limit(int64_t bytes) {
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(bytes) > limit.rlim_cur) {
    throw_system_error(EFBIG);
  }
}

// A request that cannot be met would fill the disk for a moment, for every process.
void check_free_space(int descriptor, int64_t bytes) {
  struct statvfs disk;
  const bool is_known = fstatvfs(descriptor, &disk) == 0 && disk.f_blocks > 0;
  if (!is_known) return;
  const double free_bytes = static_cast<double>(disk.f_bavail) * disk.f_frsize;
  if (free_bytes < bytes) throw_system_error(ENOSPC);
}

// Grows a file of `from` bytes to `to` bytes that the disk has set aside. Returns 0 or an errno.
int preallocate(int descriptor, int64_t from, int64_t to) {
#ifdef __APPLE__
  fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, to - from, 0};
  if (fcntl(descriptor, F_PREALLOCATE, &request) < 0) return errno;
  if (ftruncate(descriptor, to) < 0) return errno;
  return 0;
#else
  return posix_fallocate(descriptor, from, to - from);
#endif
}

void truncate_to(int descriptor, int64_t bytes) {
  checked_system_call([&] { return ftruncate(descriptor, bytes); });
}

// Returns what is left of the pieces without their first `bytes` bytes and any empty ones in front.
std::span<iovec> skip_bytes(std::span<iovec> pieces, size_t bytes) {
  while (!pieces.empty() && bytes >= pieces[0].iov_len) {
    bytes -= pieces[0].iov_len;
    pieces = pieces.subspan(1);
  }
  if (!pieces.empty()) {
    pieces[0].iov_base = static_cast<char*>(pieces[0].iov_base) + bytes;
    pieces[0].iov_len -= bytes;
  }
  return pieces;
}

// Repeats preadv or pwritev until all the pieces are done, as either may stop early.
template <class Transfer>
void transfer_all(Transfer transfer, int descriptor, int64_t offset, std::span<iovec> pieces) {
  pieces = skip_bytes(pieces, 0);
  while (!pieces.empty()) {
    const int count = static_cast<int>(pieces.size());
    const size_t done =
        checked_system_call([&] { return transfer(descriptor, pieces.data(), count, offset); });
    if (done == 0) throw_system_error(EIO);
    offset += done;
    pieces = skip_bytes(pieces, done);
  }
}

}  // namespace

std::string temporary_path(const std::string& folder) {
  static std::atomic<int> next_number = 0;
  const int number = next_number++;
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return text(folder, "/.kvx-", getpid(), "-", now, "-", number, ".tmp");
}

File::File(const std::string& path, int flags)
    : descriptor_(checked_system_call([&] { return open(c_path(path), flags | O_CLOEXEC); })) {}

File File::create(const std::string& path, mode_t mode) {
  constexpr int kFlags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
  return File(checked_system_call([&] { return open(c_path(path), kFlags, mode); }));
}

std::optional<File> File::try_nameless([[maybe_unused]] const std::string& folder,
                                       [[maybe_unused]] mode_t mode) {
#ifdef O_TMPFILE
  const int descriptor = open(c_path(folder), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
  if (descriptor >= 0) return File(descriptor);
#endif
  return std::nullopt;
}

File File::nameless(const std::string& folder) {
  if (std::optional<File> file = try_nameless(folder, 0600)) return std::move(*file);
  const std::string path = temporary_path(folder);
  File file = create(path, 0600);
  checked_system_call([&] { return unlink(path.c_str()); });
  return file;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool File::is_regular() const { return S_ISREG(status_of(descriptor_).st_mode); }

int64_t File::size() const { return status_of(descriptor_).st_size; }

void File::resize(int64_t bytes) {
  const int64_t old_bytes = size();
  if (bytes <= old_bytes) {
    truncate_to(descriptor_, bytes);
    return;
  }
  check_size_limit(bytes);
  check_free_space(descriptor_, bytes - old_bytes);
  int error = EINTR;
  while (error == EINTR) error = preallocate(descriptor_, old_bytes, bytes);
  if (error == 0) return;
  truncate_to(descriptor_, old_bytes);
  throw_system_error(error);
}

void File::read(int64_t offset, std::span<iovec> pieces) const {
  transfer_all(preadv, descriptor_, offset, pieces);
}

void File::write(int64_t offset, std::span<iovec> pieces) {
  int64_t end = offset;
  for (const iovec& piece : pieces) end += piece.iov_len;
  check_size_limit(end);
  transfer_all(pwritev, descriptor_, offset, pieces);
}

void File::read(int64_t offset, void* data, size_t bytes) const {
  iovec piece{data, bytes};
  read(offset, {&piece, 1});
}

void File::write(int64_t offset, const void* data, size_t bytes) {
  // Apple's systems refuse to write 2 GiB at once.
  constexpr size_t kMostBytes = 1 << 30;
  char* const start = static_cast<char*>(const_cast<void*>(data));
  for (size_t done = 0; done < bytes; done += kMostBytes) {
    iovec piece{start + done, std::min(kMostBytes, bytes - done)};
    write(offset + done, {&piece, 1});
  }
}

void File::start_flush([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t bytes) noexcept {
#ifdef __linux__
  sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
#endif
}

void File::flush() {
#ifdef __APPLE__
  // On Apple's systems, fsync leaves the bytes in the drive's own cache.
  if (fcntl(descriptor_, F_FULLFSYNC) == 0) return;
#endif
  checked_system_call([this] { return fsync(descriptor_); });
}

}  // namespace kvx
