#include "base/replacement.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>

#include "base/message.h"
#include "base/system_call.h"

namespace kvx {
namespace {

// Replacing the target of a symbolic link, and not the link, keeps the link.
std::string follow_links(const std::string& path) {
  char target[PATH_MAX];
  if (realpath(c_path(path), target)) return target;
  return path;
}

// Returns nothing if no file is there yet, and throws if something else than a file is.
std::optional<mode_t> permissions_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) {
    if (errno != ENOENT || path.empty()) throw_system_error(errno);
    return std::nullopt;
  }
  if (S_ISDIR(status.st_mode)) throw_system_error(EISDIR);
  if (!S_ISREG(status.st_mode)) throw_system_error(ENOTSUP);
  return status.st_mode & 0777;
}

std::string folder_of(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == path.npos ? "." : path.substr(0, slash + 1);
}

// Only a link through /proc can give a nameless file a name, and Android's apps may make none.
bool can_link_nameless_files() {
#ifdef __ANDROID__
  return false;
#else
  return access("/proc/self/fd", F_OK) == 0;
#endif
}

// Failures are ignored: some file systems cannot flush a folder, and the rename cannot be undone.
void flush_folder(const std::string& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

}  // namespace

Replacement::Replacement(const std::string& path)
    : path_(follow_links(path)), folder_(folder_of(path_)) {
  const std::optional<mode_t> old_permissions = permissions_of(path_);
  if (can_link_nameless_files()) file_ = File::try_nameless(folder_, 0666);
  if (!file_) {
    temporary_path_ = temporary_path(folder_);
    file_ = File::create(temporary_path_, 0666);
  }
  if (old_permissions) fchmod(file_->descriptor(), *old_permissions);
}

Replacement::~Replacement() {
  if (!temporary_path_.empty()) unlink(temporary_path_.c_str());
}

void Replacement::link_to_temporary_path() {
  const std::string source = text("/proc/self/fd/", file_->descriptor());
  std::string target = temporary_path(folder_);
  checked_system_call([&] {
    return linkat(AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), AT_SYMLINK_FOLLOW);
  });
  temporary_path_ = std::move(target);
}

void Replacement::commit() {
  file_->flush();
  if (temporary_path_.empty()) link_to_temporary_path();
  checked_system_call([&] { return std::rename(temporary_path_.c_str(), path_.c_str()); });
  temporary_path_.clear();
  flush_folder(folder_);
}

}  // namespace kvx
