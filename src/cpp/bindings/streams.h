// CUDA streams as Python sees them. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <vector>

#include "backend/current_stream.h"
#include "backend/devices.h"

namespace kvx::python {

// The stream that `kvx.cuda.stream` has chosen, or else torch's current one, or else the default.
void* current_stream(int device);

// The point after which an array on a GPU may be used. All that share the array share this.
class Readiness {
 public:
  // The present point of the current stream.
  explicit Readiness(DLDevice device);
  // Makes `stream` wait for that point, and notes that the tensor may be used there.
  void lend(const Tensor& tensor, void* stream) const;

  std::shared_ptr<const Mark> mark;
};

// The GPU tensors of one call.
struct Borrowed {
  std::vector<std::shared_ptr<const void>> owners;
  std::vector<std::shared_ptr<Readiness>> points;
};

// While it lives, kvx works in the current stream, after the borrowed tensors are ready. Those then
// stay alive until that work has run.
class StreamedCall {
 public:
  StreamedCall(DLDevice device, Borrowed& borrowed);
  ~StreamedCall();

 private:
  Streams& gpu_;
  const int index_;
  const ScopedCudaStream stream_;
  Borrowed& borrowed_;
};

void bind_streams(nanobind::module_& module);

}  // namespace kvx::python
