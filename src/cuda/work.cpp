#include "cuda/work.h"

#include <algorithm>

#include "backend/tensor_rows.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"
#include "kvx/cuda.h"

namespace kvx::cuda {
namespace {

TensorArgument argument_of(const TensorRows& rows) {
  return {.start = reinterpret_cast<uint8_t*>(rows.at(0, 0, 0)),
          .batch_stride = rows.batch_stride,
          .token_stride = rows.token_stride,
          .head_stride = rows.head_stride,
          .dim_stride = rows.dim_stride,
          .type = element_of(rows.dtype)};
}

}  // namespace

StoredArgument stored_argument(const StoredRows& stored) {
  return {.codes = reinterpret_cast<uint8_t*>(stored.codes),
          .scales = stored.scales,
          .block_stride = stored.block_stride,
          .slot_stride = stored.slot_stride,
          .head_stride = stored.head_stride,
          .scale_block_stride = stored.scale_block_stride,
          .scale_slot_stride = stored.scale_slot_stride,
          .format = static_cast<int32_t>(stored.format),
          .heads = stored.heads,
          .dim = stored.dim,
          .row_bytes = static_cast<int32_t>(info(stored.format).row_bytes(stored.dim)),
          .rotated = stored.rotated,
          .block_size = static_cast<int32_t>(stored.block_size),
          .cohorts = stored.cohorts};
}

Work::Work(Gpu& device, Capture capture)
    : gpu(device),
      stream(static_cast<CUstream>(ScopedCudaStream::current(device.index))),
      context_(device) {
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
                        int threads, bool is_early) {
  constexpr int64_t kMostBlocksInYOrZ = 65535;
  if (std::ranges::min(grid) == 0) return;
  if (grid[0] > INT32_MAX || std::max(grid[1], grid[2]) > kMostBlocksInYOrZ) {
    fail("a launch of ", grid[0], " x ", grid[1], " x ", grid[2], " blocks is past CUDA's limits.",
         " Pass fewer tokens, or fewer than 65536 pools, in one call.");
  }
  void* parameters[] = {const_cast<void*>(arguments)};
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid[0]),
                              .gridDimY = static_cast<unsigned>(grid[1]),
                              .gridDimZ = static_cast<unsigned>(grid[2]),
                              .blockDimX = static_cast<unsigned>(threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(shared_bytes),
                              .hStream = stream,
                              .attrs = &early,
                              .numAttrs = is_early};
  check(driver().cuLaunchKernelEx(&config, kernel, parameters, nullptr), "launch a kernel");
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
void Work::note_callers_memory(const void* first, int64_t element_bytes) {
  if (address_of(first) % std::min<int64_t>(element_bytes, 16) != 0) {
    fail("a CUDA tensor with elements of ", element_bytes, " bytes starts at ", first,
         ", which is no multiple of that. Pass a copy.");
  }
  gpu.allocator.note_use(first, id_);
}

Tensor Work::to_gpu(const Tensor& tensor) {
  if (is_host(tensor.device)) {
    input_copies_.push_back(copy_here(tensor));
    return input_copies_.back();
  }
  if (tensor.size() > 0) note_callers_memory(tensor.bytes(), tensor.dtype.bytes());
  return tensor;
}

void Work::write_in_pieces(std::byte* to, std::span<const std::byte> bytes) {
  for (int64_t done = 0; done < std::ssize(bytes); done += Allocator::kMostPinnedBytes) {
    write(to + done, &bytes[done], std::min(std::ssize(bytes) - done, Allocator::kMostPinnedBytes));
  }
}

void Work::read(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) {
    check(driver().cuMemcpyDtoHAsync(to, address_of(from), bytes, stream), "copy to the host");
  }
  wait();
}

void Work::copy(const Tensor& to, const Tensor& from) {
  if (to.size() == 0) return;
  const int64_t element_bytes = to.dtype.bytes();
  CopyArguments arguments{.to = reinterpret_cast<uint8_t*>(to_gpu(to).bytes()),
                          .from = reinterpret_cast<uint8_t*>(to_gpu(from).bytes()),
                          .count = to.size(),
                          .axes = to.ndim,
                          .unit = static_cast<int32_t>(element_bytes)};
  for (int axis = 0; axis < to.ndim; ++axis) {
    arguments.sizes[axis] = to.shape[axis];
    arguments.to_strides[axis] = to.strides[axis] * element_bytes;
    arguments.from_strides[axis] = from.strides[axis] * element_bytes;
  }
  launch(gpu.kernels.copy_tensor, arguments, {ceil_div(arguments.count, kThreads), 1, 1});
}

Tensor Work::copy_here(const Tensor& tensor) {
  const Tensor result = allocate(tensor);
  if (is_host(tensor.device)) {
    const Tensor row_major = is_row_major(tensor) ? tensor : clone_host(tensor);
    write(result.data, row_major.bytes(), row_major_bytes(result));
  } else {
    copy(result, tensor);
  }
  return result;
}

Tensor Work::copy_to_host(const Tensor& tensor) {
  const Tensor result = allocate_host(tensor);
  const Tensor row_major = is_row_major(tensor) ? tensor : copy_here(tensor);
  read(result.data, row_major.bytes(), row_major_bytes(result));
  return result;
}

TensorArgument Work::input(const TensorRows& rows) {
  if (!rows.data) return {.type = kAbsent};
  if (is_host(rows.device)) {
    const Tensor on_gpu = to_gpu(as_tensor(rows));
    return argument_of(as_rows(on_gpu));
  }
  note_callers_memory(rows.at(0, 0, 0), rows.dtype.bytes());
  return argument_of(rows);
}

TensorArgument Work::output(const TensorRows& rows) {
  if (!rows.data || !is_host(rows.device)) return input(rows);
  const Tensor callers = as_tensor(rows);
  outputs_.push_back({.callers = callers, .on_gpu = allocate(callers)});
  return argument_of(as_rows(outputs_.back().on_gpu));
}

void Work::deliver() {
  for (const auto& [callers, on_gpu] : outputs_) {
    if (is_row_major(callers)) {
      read(callers.bytes(), on_gpu.data, row_major_bytes(on_gpu));
    } else {
      copy_host(callers, copy_to_host(on_gpu));
    }
  }
  outputs_.clear();
}

}  // namespace kvx::cuda
