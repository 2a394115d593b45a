#include "cuda/work.h"

#include <algorithm>

#include "backend/checks.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"
#include "kvx/cuda.h"

namespace kvx::cuda {
namespace {

TensorArgument argument_of(const TensorRows& rows) {
  return {reinterpret_cast<uint8_t*>(rows.at(0, 0, 0)),
          rows.batch_stride,
          rows.token_stride,
          rows.head_stride,
          rows.dim_stride,
          element_of(rows.dtype)};
}

}  // namespace

PoolArgument pool_argument(const StoredRows& pool) {
  return {reinterpret_cast<uint8_t*>(pool.codes),
          pool.scales,
          pool.block_stride,
          pool.slot_stride,
          pool.head_stride,
          pool.scale_block_stride,
          pool.scale_slot_stride,
          static_cast<int32_t>(pool.format),
          pool.dim,
          static_cast<int32_t>(info(pool.format).row_bytes(pool.dim)),
          pool.rotated};
}

Work::Work(Gpu& own, Capture capture)
    : gpu(own), stream(static_cast<CUstream>(ScopedCudaStream::current(own.index))), context_(own) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().cuStreamIsCapturing(stream, &status), "use the stream");
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) {
    check(driver().cuStreamGetId(stream, &id_), "use the stream");
  } else if (capture == kRefuseCapture) {
    refuse_capture();
  }
}

void Work::refuse_capture() const {
  fail<DeviceError>(
      "the stream is being captured into a CUDA graph, which cannot repeat this call.",
      " Capture a plan's run, or ops.store on CUDA tensors, and nothing else.");
}

void Work::launch_bytes(CUfunction kernel, const void* arguments, Grid grid, int64_t shared_bytes,
                        int threads) {
  if (std::ranges::min(grid) == 0) return;
  if (grid[0] > INT32_MAX || std::max(grid[1], grid[2]) > 65535) {
    fail("a launch of ", grid[0], " x ", grid[1], " x ", grid[2], " blocks is past CUDA's limits.",
         " Pass fewer tokens, or fewer than 65536 pools, in one call.");
  }
  void* parameters[] = {const_cast<void*>(arguments)};
  check(driver().cuLaunchKernel(kernel, grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes,
                                stream, parameters, nullptr),
        "launch a kernel");
}

void Work::wait() const { check(driver().cuStreamSynchronize(stream), "run the stream's work"); }

Memory Work::allocate(int64_t bytes) {
  if (is_captured()) refuse_capture();
  return gpu.allocator.allocate(bytes, id_);
}

Tensor Work::allocate(const Tensor& like) {
  Tensor tensor = row_major_like(like);
  const Memory memory = allocate(row_major_bytes(tensor));
  tensor.data = memory.get();
  tensor.device = gpu.device();
  tensor.owner = memory;
  return tensor;
}

// A misaligned access would end all use of the GPU in this process.
void Work::use(const void* first, int64_t item) {
  if (address_of(first) % std::min<int64_t>(item, 16) != 0) {
    fail("a CUDA tensor with elements of ", item, " bytes starts at ", first,
         ", which is no multiple of that. Pass a copy.");
  }
  gpu.allocator.note_use(first, id_);
}

Tensor Work::here(const Tensor& tensor) {
  if (is_host(tensor.device)) return copies_.emplace_back(copy_here(tensor));
  if (tensor.size() > 0) use(tensor.bytes(), tensor.dtype.bytes());
  return tensor;
}

void Work::read(void* to, const void* from, int64_t bytes) const {
  if (bytes)
    check(driver().cuMemcpyDtoHAsync(to, address_of(from), bytes, stream), "copy to the host");
  wait();
}

void Work::copy(const Tensor& to, const Tensor& from) {
  if (to.size() == 0) return;
  const int64_t item = to.dtype.bytes();
  CopyArguments job{reinterpret_cast<uint8_t*>(here(to).bytes()),
                    reinterpret_cast<uint8_t*>(here(from).bytes()), to.size()};
  job.axes = to.ndim;
  job.unit = static_cast<int32_t>(item);
  for (int axis = 0; axis < to.ndim; ++axis) {
    job.sizes[axis] = to.shape[axis];
    job.to_strides[axis] = to.strides[axis] * item;
    job.from_strides[axis] = from.strides[axis] * item;
  }
  launch(gpu.kernels.copy_tensor, job, {ceil_div(job.count, kThreads), 1, 1});
}

Tensor Work::copy_here(const Tensor& tensor) {
  const Tensor result = allocate(tensor);
  if (!is_host(tensor.device)) return copy(result, tensor), result;
  const Tensor compact = is_row_major(tensor) ? tensor : clone_host(tensor);
  write(result.data, compact.bytes(), row_major_bytes(result));
  return result;
}

Tensor Work::copy_to_host(const Tensor& tensor) {
  const Tensor result = allocate_host(tensor);
  const Tensor compact = is_row_major(tensor) ? tensor : copy_here(tensor);
  read(result.data, compact.bytes(), row_major_bytes(result));
  return result;
}

TensorArgument Work::input(const TensorRows& rows) {
  if (!rows.data) return {};
  if (is_host(rows.device)) return argument_of(as_rows(here(as_tensor(rows))));
  use(rows.at(0, 0, 0), rows.dtype.bytes());
  return argument_of(rows);
}

TensorArgument Work::output(const TensorRows& rows) {
  if (!rows.data || !is_host(rows.device)) return input(rows);
  const Tensor wanted = as_tensor(rows);
  return argument_of(as_rows(owed_.emplace_back(wanted, allocate(wanted)).second));
}

void Work::deliver() {
  for (const auto& [wanted, made] : owed_) {
    is_row_major(wanted) ? read(wanted.bytes(), made.data, row_major_bytes(made))
                         : copy_host(wanted, copy_to_host(made));
  }
  owed_.clear();
}

}  // namespace kvx::cuda
