// A cache's lock, which no destructor waits for.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/fork_safe_mutex.h"

namespace kvx::core {

// What a handle holds of a cache, and must give back under its lock.
class Releasable {
 public:
  virtual ~Releasable() = default;
  virtual void release() noexcept = 0;

 private:
  friend class CacheLock;

  Releasable* next_dropped_ = nullptr;
};

// A destructor runs in any thread and under any other lock, such as Python's, while a prefill may
// hold this one for minutes. So it leaves what it holds for whoever has the lock next, and no call
// can tell the difference.
class CacheLock {
 public:
  CacheLock() = default;
  ~CacheLock();

  // Waits for the lock, unless the thread is interrupted.
  std::unique_lock<std::mutex> acquire();
  // Releases it now if the lock is free, and else later.
  void drop(std::unique_ptr<Releasable> releasable) noexcept;
  // Releases what was dropped while the lock was held. The caller still holds it.
  void release_dropped() noexcept;

 private:
  ForkSafeMutex mutex_;
  std::atomic<Releasable*> dropped_ = nullptr;  // the first of a list
};

}  // namespace kvx::core
