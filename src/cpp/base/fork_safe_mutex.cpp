#include "base/fork_safe_mutex.h"

#include <pthread.h>

namespace kvx {
namespace {

struct Registry {
  std::mutex mutex;
  std::list<std::mutex*> members;
  int64_t forks = 0;
};

Registry& registry();

void lock_all() {
  registry().mutex.lock();
  for (std::mutex* member : registry().members) member->lock();
}

void unlock_all() {
  for (std::mutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

void start_child() {
  ++registry().forks;
  unlock_all();
}

// The registry is never destroyed, as a mutex may outlive the static destructors.
Registry& registry() {
  static Registry* const instance = [] {
    auto* made = new Registry;
    pthread_atfork(lock_all, unlock_all, start_child);
    return made;
  }();
  return *instance;
}

}  // namespace

int64_t forks_so_far() { return registry().forks; }

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  entry_ = registry().members.insert(registry().members.end(), this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().members.erase(entry_);
}

}  // namespace kvx
