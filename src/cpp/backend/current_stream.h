// A call works in the stream of the innermost ScopedCudaStream. C and Python have no such scopes:
// there a thread chooses its stream, and each call opens a scope for that choice.
#pragma once

#include <optional>

#include "kvx/cuda.h"

namespace kvx {

// The device that the public API means by a CUDA index.
DLDevice cuda_device(int index);

// Chooses this thread's stream for that GPU until further notice, or with nothing, forgets it.
void choose_stream(const char* operation, int index, std::optional<void*> stream);
std::optional<void*> chosen_stream(int index);
// One more than the highest index for which this thread has ever chosen a stream.
int chosen_streams_end();

// Runs body() in the streams that this thread has chosen, for the GPUs from `first` on.
template <class Body>
void in_chosen_streams(const Body& body, int first = 0) {
  for (int index = first; index < chosen_streams_end(); ++index) {
    if (const std::optional<void*> stream = chosen_stream(index)) {
      const ScopedCudaStream scope(*stream, index);
      return in_chosen_streams(body, index + 1);
    }
  }
  body();
}

}  // namespace kvx
