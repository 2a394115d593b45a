#include "backend/current_stream.h"

#include <algorithm>

#include "backend/devices.h"
#include "base/message.h"

namespace kvx {
namespace {

constexpr int kMostGpus = 64;

thread_local const ScopedCudaStream* innermost_scope = nullptr;
// A fixed array needs no destructor, so calls from a thread's other destructors still find it.
thread_local std::optional<void*> chosen_streams[kMostGpus];
thread_local int chosen_end = 0;

}  // namespace

DLDevice cuda_device(int index) { return {kDLCUDA, index}; }

void choose_stream(const char* operation, int index, std::optional<void*> stream) {
  check_within(operation, "device", index, 0, kMostGpus - 1);
  chosen_streams[index] = stream;
  chosen_end = std::max(chosen_end, index + 1);
}

std::optional<void*> chosen_stream(int index) {
  if (index < 0 || index >= kMostGpus) return std::nullopt;
  return chosen_streams[index];
}

int chosen_streams_end() { return chosen_end; }

ScopedCudaStream::ScopedCudaStream(void* stream, int device)
    : stream_(stream), device_(device), outer_(innermost_scope) {
  innermost_scope = this;
}

ScopedCudaStream::~ScopedCudaStream() { innermost_scope = outer_; }

void* ScopedCudaStream::current(int device) {
  for (const ScopedCudaStream* scope = innermost_scope; scope; scope = scope->outer_) {
    if (scope->device_ == device) return scope->stream_;
  }
  return nullptr;
}

void cuda_synchronize(int device) { get_streams(cuda_device(device)).synchronize(); }

}  // namespace kvx
