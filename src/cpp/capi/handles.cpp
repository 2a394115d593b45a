#include "capi/handles.h"

#include <cstring>
#include <unordered_map>

#include "base/fork_safe_mutex.h"
#include "base/message.h"

namespace kvx::capi {
namespace {

struct Handles {
  struct Entry {
    std::shared_ptr<void> object;
    const char* kind;
  };

  ForkSafeMutex mutex;
  std::unordered_map<uintptr_t, Entry> live;
  uintptr_t next = 1 << 16;
};

// Never destroyed: a host may free its handles in a static destructor.
Handles& handles() {
  static Handles* const instance = new Handles;
  return *instance;
}

}  // namespace

// The object is copied, so that if this fails, it is destroyed after the lock is gone.
void* add_handle(std::shared_ptr<void> object, const char* kind) {
  Handles& all = handles();
  const std::lock_guard lock(all.mutex);
  // Aligned as an address would be, for languages that keep flags in a pointer's low bits.
  all.live.emplace(all.next += 16, Handles::Entry{object, kind});
  return reinterpret_cast<void*>(all.next);
}

std::shared_ptr<void> find_handle(const char* function, const void* handle, const char* kind,
                                  bool removes) {
  Handles& all = handles();
  const std::lock_guard lock(all.mutex);
  const auto entry = all.live.find(reinterpret_cast<uintptr_t>(handle));
  if (entry == all.live.end()) {
    fail(function, ": the ", kind, handle ? " was freed, or is no handle of kvx's." : " is null.");
  }
  if (std::strcmp(entry->second.kind, kind) != 0) {
    fail(function, ": the handle is a ", entry->second.kind, ", but must be a ", kind, ".");
  }
  std::shared_ptr<void> object = entry->second.object;
  if (removes) all.live.erase(entry);
  return object;
}

}  // namespace kvx::capi
