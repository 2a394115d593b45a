// Makes the Nth call that writes to the disk fail, or end the process, for every N.
#ifdef __linux__
#include <fcntl.h>
#include <signal.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "check.h"
#include "files.h"
#include "model.h"

namespace {

std::atomic<int64_t> writes_allowed = -1;
bool kills = false, stays_full = false;

bool write_fails() {
  if (writes_allowed < 0 || writes_allowed-- > 0) return false;
  if (kills) raise(SIGKILL);
  if (stays_full) writes_allowed = 0;
  errno = ENOSPC;
  return true;
}

}  // namespace

// The linker sends the library's calls here.
extern "C" {
ssize_t __real_pwritev(int, const iovec*, int, off_t);
int __real_fsync(int);
int __real_rename(const char*, const char*);
int __real_linkat(int, const char*, int, const char*, int);
int __real_posix_fallocate(int, off_t, off_t);

// Each write is a short one.
ssize_t __wrap_pwritev(int file, const iovec* pieces, int, off_t offset) {
  const iovec part{pieces[0].iov_base, std::min<size_t>(pieces[0].iov_len, 1000)};
  return write_fails() ? -1 : __real_pwritev(file, &part, 1, offset);
}
int __wrap_fsync(int file) { return write_fails() ? -1 : __real_fsync(file); }
int __wrap_rename(const char* from, const char* to) {
  return write_fails() ? -1 : __real_rename(from, to);
}
int __wrap_linkat(int at, const char* from, int to_at, const char* to, int flags) {
  return write_fails() ? -1 : __real_linkat(at, from, to_at, to, flags);
}
int __wrap_posix_fallocate(int file, off_t offset, off_t bytes) {
  return write_fails() ? ENOSPC : __real_posix_fallocate(file, offset, bytes);
}
}

namespace {

const kvx::LayerOptions kLayer{2, {32, kvx::Format::kInt8}, {32}};

void step(kvx::Sequence& sequence, int tokens) {
  test::Floats x(tokens, 2, 32, tokens);
  for (const int layer : {0, 1}) sequence.append(layer, x.tensor(), x.tensor());
}

std::string saved(const kvx::Sequence& sequence) {
  const test::Folder folder;
  sequence.save(folder / "a");
  return test::read_file(folder / "a");
}

}  // namespace

TEST(a_failed_or_killed_save_leaves_the_earlier_file) {
  const test::Folder folder;
  kvx::Cache cache({.layers = {kLayer, kLayer}});
  kvx::Sequence sequence = cache.sequence();
  step(sequence, 5);
  const std::string earlier = saved(sequence), path = folder / "a";
  step(sequence, 20);
  const std::string later = saved(sequence);
  for (int64_t n = 0;; ++n) {
    test::write_file(path, earlier);
    bool threw = false;
    writes_allowed = n;
    try {
      sequence.save(path);
    } catch (const kvx::SnapshotError&) {
      threw = true;
    }
    const bool reached = writes_allowed.exchange(-1) < 0;
    CHECK(test::read_file(path) == (threw ? earlier : later) && folder.entries() == 1, "write ", n);
    CHECK(reached || n > 15, n);
    if (!reached) return;

    const test::Folder other;
    test::write_file(other / "a", earlier);
    const pid_t child = fork();
    if (child == 0) {
      kills = true;
      writes_allowed = n;
      sequence.save(other / "a");
      _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status), "kill ", n);
    CHECK(test::read_file(other / "a") == (threw ? earlier : later), "kill ", n);
  }
}

TEST(a_disk_that_fills_at_any_point_changes_nothing) {
  const test::Folder folder;
  for (int64_t n = 0;; ++n) {
    kvx::Cache cache({.layers = {kLayer, kLayer}, .memory_limit = 15000, .spill_dir = folder.path});
    kvx::Sequence sequence = cache.sequence();
    step(sequence, 20);
    const std::string before = saved(sequence);
    bool threw = false;
    stays_full = true;
    writes_allowed = n;
    try {
      step(sequence, 300);
    } catch (const kvx::CacheFullError&) {
      threw = true;
    }
    writes_allowed = -1;
    stays_full = false;
    if (!threw) {
      CHECK(n > 15 && cache.stats().resident_bytes == 0 && folder.entries() == 0, n);
      return;
    }
    CHECK(saved(sequence) == before, "write ", n);
    step(sequence, 300);
    sequence.truncate(20);
    CHECK(saved(sequence) == before, "after write ", n);
  }
}
#endif
