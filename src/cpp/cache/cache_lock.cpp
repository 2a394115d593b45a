#include "cache/cache_lock.h"

#include <utility>

#include "base/interruption.h"

namespace kvx::core {

// The cache's parts are gone by now, so there is nothing to give back to.
CacheLock::~CacheLock() {
  Releasable* releasable = dropped_;
  while (releasable) delete std::exchange(releasable, releasable->next_dropped_);
}

std::unique_lock<std::mutex> CacheLock::acquire() {
  std::unique_lock<std::mutex> lock = lock_interruptibly(mutex_);
  release_dropped();
  return lock;
}

void CacheLock::drop(std::unique_ptr<Releasable> releasable) noexcept {
  Releasable* const first = releasable.release();
  first->next_dropped_ = dropped_;
  while (!dropped_.compare_exchange_weak(first->next_dropped_, first)) continue;
  const std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
  if (lock.owns_lock()) release_dropped();
}

void CacheLock::release_dropped() noexcept {
  if (!dropped_) return;
  Releasable* releasable = dropped_.exchange(nullptr);
  while (releasable) {
    releasable->release();
    delete std::exchange(releasable, releasable->next_dropped_);
  }
}

}  // namespace kvx::core
