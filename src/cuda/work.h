// One call's work in the caller's current stream: its launches, its scratch memory and its copies.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/jobs.h"
#include "base/arithmetic.h"
#include "cuda/gpu.h"

namespace kvx::cuda {

// The number of thread blocks along each axis of a launch.
using Grid = std::array<int64_t, 3>;

StoredArgument stored_argument(const StoredRows& stored);

// While it lives, the GPU's context is current. Memory that is said to last for the Work is dropped
// with it, which is safe because the stream orders any reuse after the launches.
class Work {
 public:
  // Whether the call may be captured into a CUDA graph. If not, a capture is an error.
  enum Capture { kRefuseCapture, kAllowCapture };
  explicit Work(Gpu& device, Capture capture = kRefuseCapture);

  bool is_captured() const { return id_ == kAnyStream; }
  StreamId stream_id() const { return id_; }

  template <class Arguments>
  void launch(CUfunction kernel, const Arguments& arguments, Grid grid, int64_t shared_bytes = 0,
              int threads = kThreads) {
    launch_bytes(kernel, &arguments, grid, shared_bytes, threads, false);
  }
  // The same, but the kernel may start while the one before it still runs, which hides the time
  // between them. It must call await_earlier_kernels.
  template <class Arguments>
  void launch_early(CUfunction kernel, const Arguments& arguments, Grid grid, int64_t shared_bytes,
                    int threads) {
    launch_bytes(kernel, &arguments, grid, shared_bytes, threads, gpu.starts_kernels_early);
  }
  // Launches a warp for each of `count` rows in each list, with shared memory for `dim` floats.
  template <class Arguments>
  void launch_rows(CUfunction kernel, const Arguments& arguments, int64_t count, int dim,
                   int64_t lists = 1) {
    launch(kernel, arguments, {ceil_div(count, kWarps), lists, 1},
           kWarps * padded(dim) * sizeof(float));
  }
  void wait() const;

  Memory allocate(int64_t bytes);
  Tensor allocate(const Tensor& like);
  // Returns memory that lasts for the Work.
  template <class T>
  T* scratch(int64_t count) {
    scratch_.push_back(allocate(count * sizeof(T)));
    return reinterpret_cast<T*>(scratch_.back().get());
  }
  // Returns a copy on the GPU that lasts for the Work.
  template <class T>
  T* upload(std::span<const T> items) {
    T* const copy = scratch<T>(std::ssize(items));
    write(copy, items.data(), items.size_bytes());
    return copy;
  }
  // Returns the tensor itself if it is on this GPU, and else a copy that lasts for the Work.
  Tensor to_gpu(const Tensor& tensor);
  // Checks the alignment of a caller's memory on this GPU, and notes that the stream uses it.
  void note_callers_memory(const void* first, int64_t element_bytes);

  // Copies from the host, whose bytes may change once this returns.
  void write(void* to, const void* from, int64_t bytes) {
    gpu.allocator.upload(to, from, bytes, stream);
  }
  // The same, in pieces that are each too small to wait for the stream.
  void write_in_pieces(std::byte* to, std::span<const std::byte> bytes);
  // Copies to the host, and waits for the stream.
  void read(void* to, const void* from, int64_t bytes) const;
  // Copies between two tensors of one shape and dtype on this GPU.
  void copy(const Tensor& to, const Tensor& from);
  // Returns a row-major copy on this GPU of a tensor that is there or on the host.
  Tensor copy_here(const Tensor& tensor);
  // Waits for a row-major host copy of a tensor on this GPU.
  Tensor copy_to_host(const Tensor& tensor);

  // Describes rows that kernels read. Rows on the host go through a copy.
  TensorArgument input(const TensorRows& rows);
  // Describes rows that kernels write. Rows on the host get their values from `deliver`.
  TensorArgument output(const TensorRows& rows);
  // Waits for the outputs that are on the host, if there are any, and fills them.
  void deliver();

  Gpu& gpu;
  const CUstream stream;

 private:
  // A host tensor of the caller's, and the memory on the GPU that kernels write in its place.
  struct Output {
    Tensor callers;
    Tensor on_gpu;
  };

  void launch_bytes(CUfunction kernel, const void* arguments, Grid grid, int64_t shared_bytes,
                    int threads, bool is_early);
  [[noreturn]] void refuse_capture() const;

  const InContext context_;
  StreamId id_ = kAnyStream;
  std::vector<Memory> scratch_;
  std::vector<Tensor> input_copies_;
  std::vector<Output> outputs_;
};

}  // namespace kvx::cuda
