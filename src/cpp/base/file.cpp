#include "base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "base/message.h"

namespace kvx {
namespace {

[[noreturn]] void throw_error(int code) { throw std::system_error(code, std::generic_category()); }

template <class Call>
auto checked(const Call& call) {
  for (;;) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) throw_error(errno);
  }
}

struct stat status_of(int descriptor) {
  struct stat status;
  checked([&] { return fstat(descriptor, &status); });
  return status;
}

const char* whole(const std::string& path) {
  if (path.find('\0') != path.npos) throw_error(EINVAL);
  return path.c_str();
}

// The system would answer with a signal that ends the process.
void check_size_limit(int64_t bytes) {
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(bytes) > limit.rlim_cur) {
    throw_error(EFBIG);
  }
}

std::string unused_path(const std::string& folder) {
  static std::atomic<int> made = 0;
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return text(folder, "/.kvx-", getpid(), "-", now, "-", made++, ".tmp");
}

// Negative where the system, or the file system, has no such files.
int open_nameless([[maybe_unused]] const std::string& folder, [[maybe_unused]] mode_t mode) {
#ifdef O_TMPFILE
  return open(whole(folder), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
#else
  return -1;
#endif
}

int create(const std::string& path, mode_t mode) {
  return checked([&] { return open(whole(path), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode); });
}

int allocate(int descriptor, int64_t from, int64_t to) {
#ifdef __APPLE__
  fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, to - from, 0};
  return fcntl(descriptor, F_PREALLOCATE, &request) < 0 || ftruncate(descriptor, to) < 0 ? errno
                                                                                         : 0;
#else
  return posix_fallocate(descriptor, from, to - from);
#endif
}

template <class Transfer>
void transfer_all(int64_t offset, std::span<iovec> pieces, const Transfer& transfer) {
  for (size_t done = 0;;) {
    for (; !pieces.empty() && done >= pieces[0].iov_len; pieces = pieces.subspan(1)) {
      done -= pieces[0].iov_len;
    }
    if (pieces.empty()) return;
    pieces[0] = {static_cast<char*>(pieces[0].iov_base) + done, pieces[0].iov_len - done};
    done =
        checked([&] { return transfer(pieces.data(), static_cast<int>(pieces.size()), offset); });
    if (done == 0) throw_error(EIO);
    offset += done;
  }
}

}  // namespace

File::File(const std::string& path, int flags)
    : descriptor_(checked([&] { return open(whole(path), flags | O_CLOEXEC); })) {}

File File::nameless(const std::string& folder) {
  if (const int descriptor = open_nameless(folder, 0600); descriptor >= 0) return File(descriptor);
  const std::string path = unused_path(folder);
  File file(create(path, 0600));
  checked([&] { return unlink(path.c_str()); });
  return file;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool File::is_regular() const { return S_ISREG(status_of(descriptor_).st_mode); }

int64_t File::size() const { return status_of(descriptor_).st_size; }

void File::resize(int64_t bytes) {
  const int64_t before = size();
  const auto cut = [this](int64_t to) { checked([&] { return ftruncate(descriptor_, to); }); };
  if (bytes <= before) return cut(bytes);
  check_size_limit(bytes);
  // A request that cannot be met would fill the disk for a moment, for everyone.
  if (struct statvfs disk; fstatvfs(descriptor_, &disk) == 0 && disk.f_blocks > 0 &&
                           1.0 * disk.f_bavail * disk.f_frsize < bytes - before) {
    throw_error(ENOSPC);
  }
  int error;
  while ((error = allocate(descriptor_, before, bytes)) == EINTR) continue;
  if (error == 0) return;
  cut(before);
  throw_error(error);
}

void File::read(int64_t offset, std::span<iovec> pieces) const {
  transfer_all(offset, pieces, [this](auto... call) { return preadv(descriptor_, call...); });
}

void File::write(int64_t offset, std::span<iovec> pieces) {
  int64_t end = offset;
  for (const iovec& piece : pieces) end += piece.iov_len;
  check_size_limit(end);
  transfer_all(offset, pieces, [this](auto... call) { return pwritev(descriptor_, call...); });
}

void File::read(int64_t offset, void* data, size_t bytes) const {
  iovec piece{data, bytes};
  read(offset, {&piece, 1});
}

void File::write(int64_t offset, const void* data, size_t bytes) {
  constexpr size_t kMost = 1 << 30;  // Apple refuses 2 GiB at once
  for (size_t done = 0; done < bytes; done += kMost) {
    iovec piece{static_cast<char*>(const_cast<void*>(data)) + done, std::min(kMost, bytes - done)};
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
  if (fcntl(descriptor_, F_FULLFSYNC) == 0) return;  // fsync stops at the drive's own cache
#endif
  checked([this] { return fsync(descriptor_); });
}

Replacement::Replacement(const std::string& path) : path_(path) {
  // A link stays a link.
  if (char target[PATH_MAX]; realpath(whole(path), target)) path_ = target;
  struct stat old;
  const bool exists = stat(path_.c_str(), &old) == 0;
  if (!exists && (errno != ENOENT || path.empty())) throw_error(errno);
  if (exists && !S_ISREG(old.st_mode)) throw_error(S_ISDIR(old.st_mode) ? EISDIR : ENOTSUP);
  const size_t slash = path_.rfind('/');
  folder_ = slash == path_.npos ? "." : path_.substr(0, slash + 1);

  // Only a link through /proc can give a nameless file a name, and Android's apps may make none.
#ifndef __ANDROID__
  if (access("/proc/self/fd", F_OK) == 0) file_ = File(open_nameless(folder_, 0666));
#endif
  if (file_.descriptor() < 0) {
    std::string own_path = unused_path(folder_);
    file_ = File(create(own_path, 0666));
    own_path_ = std::move(own_path);
  }
  if (exists) fchmod(file_.descriptor(), old.st_mode & 0777);
}

Replacement::~Replacement() {
  if (!own_path_.empty()) unlink(own_path_.c_str());
}

void Replacement::commit() {
  file_.flush();
  if (own_path_.empty()) {
    const std::string source = text("/proc/self/fd/", file_.descriptor());
    std::string own_path = unused_path(folder_);
    checked([&] {
      return linkat(AT_FDCWD, source.c_str(), AT_FDCWD, own_path.c_str(), AT_SYMLINK_FOLLOW);
    });
    own_path_ = std::move(own_path);
  }
  checked([&] { return std::rename(own_path_.c_str(), path_.c_str()); });
  own_path_.clear();
  // Some file systems cannot flush a folder, and by now there is no way back.
  const File folder(open(folder_.c_str(), O_RDONLY | O_CLOEXEC));
  if (folder.descriptor() >= 0) fsync(folder.descriptor());
}

}  // namespace kvx
