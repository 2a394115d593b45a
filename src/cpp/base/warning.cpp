#include "base/warning.h"

#include <algorithm>
#include <atomic>
#include <cstdio>

namespace kvx {
namespace {

std::atomic<bool> collects_warnings = false;

}  // namespace

void WarningList::add(const char* message) noexcept {
  for (const char*& entry : messages_) {
    if (!entry) entry = message;
    if (entry == message) return;
  }
}

const char* WarningList::take() noexcept {
  const char* const oldest = messages_.front();
  if (!oldest) return nullptr;
  std::copy(messages_.begin() + 1, messages_.end(), messages_.begin());
  messages_.back() = nullptr;
  return oldest;
}

void warn(const char* message) noexcept {
  if (collects_warnings) {
    thread_warnings().add(message);
  } else {
    std::fprintf(stderr, "%s\n", message);
  }
}

void collect_warnings() noexcept { collects_warnings = true; }

WarningList& thread_warnings() noexcept {
  thread_local WarningList warnings;
  return warnings;
}

}  // namespace kvx
