#include "cache/cache_lock.h"

#include <utility>

#include "base/interruption.h"

namespace kvx::core {

// The cache's parts are gone by now, so there is nothing to give back to.
CacheLock::~CacheLock() {
  Holding* holding = dropped_;
  while (holding) delete std::exchange(holding, holding->next_dropped_);
}

std::unique_lock<std::mutex> CacheLock::acquire() {
  std::unique_lock<std::mutex> lock = lock_interruptibly(mutex_);
  release_dropped();
  return lock;
}

void CacheLock::drop(std::unique_ptr<Holding> holding) noexcept {
  Holding* const first = holding.release();
  first->next_dropped_ = dropped_;
  while (!dropped_.compare_exchange_weak(first->next_dropped_, first)) continue;
  const std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
  if (lock.owns_lock()) release_dropped();
}

void CacheLock::release_dropped() noexcept {
  if (!dropped_) return;
  Holding* holding = dropped_.exchange(nullptr);
  while (holding) {
    holding->release();
    delete std::exchange(holding, holding->next_dropped_);
  }
}

}  // namespace kvx::core
