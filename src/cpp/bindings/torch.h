// Short cuts that torch offers at run time. kvx is not built against torch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "kvx/tensor.h"
#include "kvx/threads.h"

namespace kvx::python {

// Takes a plain torch tensor through DLPack's C exchange API, which saves the microseconds of
// `__dlpack__`. It returns nothing for any other object, and before `connect_torch`.
std::optional<Tensor> take_torch_tensor(nanobind::handle object, bool is_written);

// Returns torch's current stream, once it has given kvx a CUDA tensor. Null is the default stream.
void* torch_stream(int device);

// Makes torch give back the GPU memory that it has cached. Returns false if it does not use CUDA.
bool empty_torch_cache();

// Returns torch's OpenMP team, or null. Its workers spin after every operation, so a second pool on
// the same cores would have to fight them.
ThreadHost* torch_threads();

void bind_torch(nanobind::module_& module);

}  // namespace kvx::python
