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
  uintptr_t latest = 1 << 16;
};

// The table is never destroyed, as a host may free its handles in a static destructor.
Handles& handles() {
  static Handles* const instance = new Handles;
  return *instance;
}

// The caller holds the lock.
auto checked_entry(Handles& all, const char* function, const void* handle, const char* kind) {
  if (!handle) fail(function, ": the ", kind, " is null.");
  const auto entry = all.live.find(reinterpret_cast<uintptr_t>(handle));
  if (entry == all.live.end()) {
    fail(function, ": the ", kind, " was freed, or is no handle of kvx's.");
  }
  if (std::strcmp(entry->second.kind, kind) != 0) {
    fail(function, ": the handle is a ", entry->second.kind, ", but must be a ", kind, ".");
  }
  return entry;
}

}  // namespace

void* add_handle(std::shared_ptr<void> object, const char* kind) {
  Handles& all = handles();
  const std::lock_guard lock(all.mutex);
  // A handle is aligned like an address, for languages that keep flags in a pointer's low bits.
  all.latest += 16;
  // The object is copied, so that if this fails, it is destroyed only after the lock is released.
  all.live.emplace(all.latest, Handles::Entry{object, kind});
  return reinterpret_cast<void*>(all.latest);
}

std::shared_ptr<void> find_handle(const char* function, const void* handle, const char* kind) {
  Handles& all = handles();
  const std::lock_guard lock(all.mutex);
  return checked_entry(all, function, handle, kind)->second.object;
}

std::shared_ptr<void> remove_handle(const char* function, const void* handle, const char* kind) {
  if (!handle) return nullptr;
  Handles& all = handles();
  const std::lock_guard lock(all.mutex);
  const auto entry = checked_entry(all, function, handle, kind);
  std::shared_ptr<void> object = std::move(entry->second.object);
  all.live.erase(entry);
  return object;
}

}  // namespace kvx::capi
