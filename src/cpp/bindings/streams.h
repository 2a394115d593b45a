// CUDA streams as Python sees them. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <vector>

#include "backend/current_stream.h"
#include "backend/devices.h"

namespace kvx::python {

// Returns the handle of a stream that is numbered as in DLPack.
void* stream_from_number(uintptr_t number);

// Returns the stream that `kvx.cuda.stream` has chosen, or else torch's current one, or else the
// default stream.
void* current_stream(int device);

// The latest work that kvx has queued on an array on a GPU. Any other stream must wait for that
// work before it uses the array. All the Arrays over one tensor share one LatestUse.
struct LatestUse {
  // Starts as all the work that the current stream has at this moment.
  explicit LatestUse(DLDevice device);
  // Makes a consumer's stream wait for that work, and notes that it may then use the tensor.
  void hand_to_stream(const Tensor& tensor, void* stream) const;

  std::shared_ptr<const Mark> mark;  // null if the work was captured into a graph
};

// What one call must track of its arguments that are on the GPU.
struct GpuArguments {
  std::vector<std::shared_ptr<const void>> owners;  // to keep alive until its work has run
  std::vector<std::shared_ptr<LatestUse>> latest_uses;
};

// While it lives, kvx works in the current stream, after the latest use of each argument. At its
// end, that work becomes their latest use, and they are kept alive until it has run.
class StreamedCall {
 public:
  StreamedCall(DLDevice device, GpuArguments& arguments);
  ~StreamedCall();
  // Whether the device has run out of memory since the call began.
  bool met_shortage() const { return streams_.shortages() != earlier_shortages_; }

 private:
  Streams& streams_;
  const int64_t earlier_shortages_ = streams_.shortages();
  const int device_index_;
  const ScopedCudaStream stream_;
  GpuArguments& arguments_;
};

void bind_streams(nanobind::module_& module);

}  // namespace kvx::python
