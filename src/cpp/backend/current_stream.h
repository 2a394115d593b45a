// Which stream a thread's calls work in. A ScopedCudaStream comes first, then the stream that the
// thread has chosen, and then the default stream. C, C++ and Python all go through this.
#pragma once

#include <optional>

#include "kvx/cuda.h"

namespace kvx {

// The device that the public API means by a CUDA index.
DLDevice cuda_device(int index);

// Chooses this thread's stream for that GPU until further notice, or with nothing, forgets it.
void choose_stream(const char* operation, int index, std::optional<void*> stream);
std::optional<void*> chosen_stream(int index);

}  // namespace kvx
