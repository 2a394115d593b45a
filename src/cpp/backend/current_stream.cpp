#include "backend/device.h"
#include "kvx/cuda.h"

namespace kvx {
namespace {

thread_local const ScopedCudaStream* innermost_stream = nullptr;

}  // namespace

ScopedCudaStream::ScopedCudaStream(void* stream, int device)
    : stream_(stream), device_(device), outer_(innermost_stream) {
  innermost_stream = this;
}

ScopedCudaStream::~ScopedCudaStream() { innermost_stream = outer_; }

void* ScopedCudaStream::current(int device) {
  for (const ScopedCudaStream* scope = innermost_stream; scope; scope = scope->outer_) {
    if (scope->device_ == device) return scope->stream_;
  }
  return nullptr;
}

void cuda_synchronize(int device) { streamed({kDLCUDA, device}).synchronize(); }

}  // namespace kvx
