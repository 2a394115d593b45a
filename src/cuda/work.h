// One call's work in the caller's current stream: its launches, its scratch memory and its copies.
#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "backend/jobs.h"
#include "cuda/gpu.h"

namespace kvx::cuda {

using Grid = std::array<int64_t, 3>;

PoolArgument pool_argument(const StoredRows& pool);

class Work {
 public:
  enum Capture { kRefuseCapture, kAllowCapture };
  explicit Work(Gpu& own, Capture capture = kRefuseCapture);

  bool is_captured() const { return id_ == kAnyStream; }
  StreamId stream_id() const { return id_; }

  template <class Arguments>
  void launch(CUfunction kernel, const Arguments& arguments, Grid grid, int64_t shared_bytes = 0,
              int threads = kThreads) {
    launch_bytes(kernel, &arguments, grid, shared_bytes, threads);
  }
  // With a warp for each of `count` rows, and shared memory for rows of `dim` floats.
  template <class Arguments>
  void launch_rows(CUfunction kernel, const Arguments& arguments, int64_t count, int dim,
                   int64_t lists = 1) {
    launch(kernel, arguments, {(count + kWarps - 1) / kWarps, lists, 1},
           kWarps * padded(dim) * sizeof(float));
  }
  void wait() const;

  Memory allocate(int64_t bytes);
  Tensor allocate(const Tensor& like);
  // This and the next two last for the work that this launches.
  template <class T>
  T* scratch(int64_t count) {
    return reinterpret_cast<T*>(held_.emplace_back(allocate(count * sizeof(T))).get());
  }
  template <class T>
  T* upload(std::span<const T> items) {
    T* const copy = scratch<T>(std::ssize(items));
    write(copy, items.data(), items.size_bytes());
    return copy;
  }
  // The tensor itself if it is on this GPU.
  Tensor here(const Tensor& tensor);
  // Checks and notes a caller's memory on this GPU, with elements of `item` bytes.
  void use(const void* first, int64_t item);

  void write(void* to, const void* from, int64_t bytes) {
    gpu.allocator.upload(to, from, bytes, stream);
  }
  void read(void* to, const void* from, int64_t bytes) const;  // it waits
  // Both are on this GPU.
  void copy(const Tensor& to, const Tensor& from);
  Tensor copy_here(const Tensor& tensor);
  Tensor copy_to_host(const Tensor& tensor);

  // Rows on the host go through a copy. Those of `output` are filled by `deliver`.
  TensorArgument input(const TensorRows& rows);
  TensorArgument output(const TensorRows& rows);
  void deliver();

  Gpu& gpu;
  const CUstream stream;

 private:
  void launch_bytes(CUfunction kernel, const void* arguments, Grid grid, int64_t shared_bytes,
                    int threads);
  [[noreturn]] void refuse_capture() const;

  const InContext context_;
  StreamId id_ = kAnyStream;
  std::vector<Memory> held_;
  std::vector<Tensor> copies_;
  std::vector<std::pair<Tensor, Tensor>> owed_;  // the caller's tensor, and its stand-in
};

}  // namespace kvx::cuda
