#include "base/warning.h"

#include <atomic>
#include <cstdio>

namespace kvx {
namespace {

std::atomic<bool> collects_warnings = false;
std::atomic<const char*> waiting_warning = nullptr;

}  // namespace

void warn(const char* message) noexcept {
  if (collects_warnings) {
    waiting_warning = message;
  } else {
    std::fprintf(stderr, "%s\n", message);
  }
}

void collect_warnings() noexcept { collects_warnings = true; }

const char* take_warning() noexcept {
  // Every call asks, and a load is cheaper than an exchange.
  if (!waiting_warning.load(std::memory_order_relaxed)) return nullptr;
  return waiting_warning.exchange(nullptr);
}

}  // namespace kvx
