#include "backend/no_wait.h"

#include <utility>

namespace kvx {
namespace {

thread_local NoWait* innermost_request = nullptr;

}  // namespace

ScopedNoWait::ScopedNoWait(NoWait* request) : outer_(std::exchange(innermost_request, request)) {}

ScopedNoWait::~ScopedNoWait() { innermost_request = outer_; }

NoWait* current_no_wait() { return innermost_request; }

}  // namespace kvx
