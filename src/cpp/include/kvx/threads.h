// The threads that run the CPU kernels. Results do not depend on them.
#pragma once

#include <cstdint>

#include "kvx/export.h"

namespace kvx {

// The default follows the CPU affinity and the container's quota.
KVX_API void set_num_threads(int64_t count);
KVX_API int get_num_threads();

// A host's own thread pool, for hosts whose workers would compete with kvx's.
class KVX_API ThreadHost {
 public:
  virtual ~ThreadHost() = default;
  // Calls work(argument) on any number of threads, ideally `threads`, and waits for all of them.
  // Meanwhile, this thread must make no other kvx call.
  // Returning false without calling it leaves the job to kvx's own pool.
  virtual bool run(int threads, void (*work)(void*), void* argument) noexcept = 0;
  // How many threads the host lends, which then replaces get_num_threads(). 0 leaves that in force.
  virtual int threads() const noexcept { return 0; }
};

// While it lives, this thread's calls run their kernels on `host`, or if null, on kvx's own pool.
class KVX_API ScopedThreadHost {
 public:
  explicit ScopedThreadHost(ThreadHost* host);
  ~ScopedThreadHost();
  ScopedThreadHost(const ScopedThreadHost&) = delete;
  ScopedThreadHost& operator=(const ScopedThreadHost&) = delete;

 private:
  ThreadHost* previous_;
};

}  // namespace kvx
