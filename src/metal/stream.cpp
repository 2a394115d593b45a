#include "metal/stream.h"

#include <algorithm>
#include <cstdio>

#include "backend/tensor_rows.h"
#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"
#include "metal/memory.h"

namespace kvx::metal {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;
constexpr int64_t kMostPendingBytes = 16 << 20;
constexpr int64_t kMostPendingLaunches = 1024;

TensorArgument describe(const Tensor& tensor, int64_t offset, Element type) {
  const auto stride = [&](int axis) {
    return tensor.shape[axis] > 1 ? tensor.strides[axis] * tensor.dtype.bytes() : 0;
  };
  return {.start = offset,
          .batch_stride = stride(0),
          .token_stride = stride(1),
          .head_stride = stride(2),
          .dim_stride = stride(3),
          .type = type};
}

// The offset goes to the kernel, not into the binding, as strides may be negative.
Operand operand_in_place(const Tensor& tensor) {
  check_within_buffer(tensor);
  return {.binding = {.buffer = tensor.data},
          .argument = describe(tensor, tensor.byte_offset, element_of(tensor.dtype)),
          .is_callers_memory = true};
}

}  // namespace

Tensor point_to_host(TensorRows& rows) {
  if (!rows.data || is_host(rows.device)) return {};
  const Tensor readable = readable_on_host(as_tensor(rows));
  rows.data = readable.data;
  rows.byte_offset = readable.byte_offset;
  rows.device = readable.device;
  return readable;
}

std::pair<Binding, std::byte*> Stream::allocate(int64_t bytes) {
  constexpr int64_t kAlignment = 64;
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  if (chunks_.empty() || last_chunk_used_ + bytes > chunks_.back().size) {
    const int64_t size = std::max(bytes, kChunkBytes);
    Object buffer = make_buffer(size);
    std::byte* const memory = contents(buffer.get());
    chunks_.push_back({.buffer = std::move(buffer), .memory = memory, .size = size});
    last_chunk_used_ = 0;
  }
  const Chunk& chunk = chunks_.back();
  const int64_t offset = last_chunk_used_;
  last_chunk_used_ += bytes;
  staged_bytes_ += bytes;
  return {Binding{.buffer = chunk.buffer.get(), .offset = offset}, chunk.memory + offset};
}

// Metal wants a buffer for every argument, used or not.
Operand Stream::absent_operand() {
  return {.binding = allocate(0).first, .argument = {.type = kAbsent}};
}

Stream::StagedTensor Stream::stage(const Tensor& like) {
  Tensor on_host = row_major_like(like);
  const auto [binding, memory] = allocate(row_major_bytes(on_host));
  on_host.data = memory;
  const TensorArgument argument = describe(on_host, 0, element_of(like.dtype));
  return {.operand = {.binding = binding, .argument = argument}, .on_host = on_host};
}

Operand Stream::input(const TensorRows& rows, int64_t copy_limit) {
  Tensor tensor = as_tensor(rows);
  if (!rows.data || tensor.size() == 0) return absent_operand();
  if (!is_host(tensor.device)) {
    if (tensor.size() * tensor.dtype.bytes() > copy_limit) return operand_in_place(tensor);
    const std::optional<Tensor> view = metal::host_view(tensor);
    if (!view) return operand_in_place(tensor);
    tensor = *view;
  }
  const StagedTensor staged = stage(tensor);
  copy_host(staged.on_host, tensor);
  return staged.operand;
}

Operand Stream::output(const TensorRows& rows) {
  const Tensor tensor = as_tensor(rows);
  if (!rows.data || tensor.size() == 0) return absent_operand();
  if (!is_host(tensor.device)) return operand_in_place(tensor);
  const StagedTensor staged = stage(tensor);
  outputs_.push_back({.callers = tensor, .staged = staged.on_host});
  return staged.operand;
}

StoredOperand Stream::stored(const StoredRows& stored) {
  const std::span<const float> static_scales(stored.scales, stored.scales ? stored.heads : 0);
  const Binding codes = stored.code_buffer ? Binding{stored.code_buffer} : allocate(0).first;
  const Binding scales = stored.scale_buffer ? Binding{stored.scale_buffer} : upload(static_scales);
  return {.codes = codes,
          .scales = scales,
          .argument = {.slot_stride = stored.slot_stride,
                       .scale_slot_stride = static_cast<int32_t>(stored.scale_slot_stride),
                       .rotated = stored.rotated,
                       .cohorts = stored.cohorts}};
}

void Stream::wait() {
  try {
    commands_.wait();
  } catch (const std::exception& error) {
    if (has_unawaited_writes_) lose_planes(error.what());
    forget_finished_work();
    check_planes();
    fail<DeviceError>(error.what(), " The cache is as it was before this call.");
  }
  for (const Output& output : outputs_) copy_host(output.callers, output.staged);
  forget_finished_work();
  check_planes();
}

bool Stream::is_full() const {
  return staged_bytes_ > kMostPendingBytes || launches_ > kMostPendingLaunches;
}

void Stream::wait_for_host_queue() {
  if (!is_in_host_queue()) return;
  commands_.ensure_command_buffer();
  wait();
}

void Stream::lose_planes(const char* reason) noexcept {
  if (!are_planes_lost_) std::snprintf(loss_reason_, sizeof loss_reason_, "%s", reason);
  are_planes_lost_ = true;
}

void Stream::check_planes() const {
  if (!are_planes_lost_) return;
  fail<DeviceError>(loss_reason_, " Stored tokens were lost with it: call cache.clear(),",
                    " and store them again.");
}

void Stream::reset() noexcept {
  try {
    commands_.wait();
  } catch (...) {
    // A failure does not matter, as all that the work wrote is being dropped.
  }
  forget_finished_work();
  chunks_.clear();
  are_planes_lost_ = false;
}

void Stream::forget_finished_work() noexcept {
  outputs_.clear();
  // One chunk of the usual size is kept for the next work.
  std::erase_if(chunks_, [](const Chunk& chunk) { return chunk.size > kChunkBytes; });
  chunks_.resize(std::min<size_t>(chunks_.size(), 1));
  last_chunk_used_ = 0;
  staged_bytes_ = 0;
  launches_ = 0;
  has_unawaited_writes_ = false;
}

}  // namespace kvx::metal
