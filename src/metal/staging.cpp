#include "metal/staging.h"

#include <algorithm>
#include <atomic>

#include "backend/tensor_rows.h"
#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "formats/table.h"
#include "metal/memory.h"

namespace kvx::metal {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;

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
  return {.binding = {.buffer = retain(tensor.data)},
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

// Metal's thread drops the last other reference once the kernels have run.
bool Staging::Chunk::is_free() const {
  if (buffer.use_count() > 1) return false;
  std::atomic_thread_fence(std::memory_order_acquire);
  return true;
}

std::pair<Binding, std::byte*> Staging::allocate(int64_t bytes) {
  constexpr int64_t kAlignment = 64;
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  auto chunk = chunks_.begin();
  for (; chunk != chunks_.end(); ++chunk) {
    if (chunk->is_free()) chunk->used = 0;
    if (chunk->used + bytes <= chunk->size) break;
  }
  if (chunk == chunks_.end()) {
    const int64_t size = std::max(bytes, kChunkBytes);
    Object buffer = make_buffer(size);
    std::byte* const memory = contents(buffer.get());
    chunk = chunks_.insert(chunk, {.buffer = std::move(buffer), .memory = memory, .size = size});
  }
  const int64_t offset = std::exchange(chunk->used, chunk->used + bytes);
  return {Binding{.buffer = chunk->buffer, .offset = offset}, chunk->memory + offset};
}

// The placeholder has a buffer of its own. In a chunk, Metal would order the launches that might
// write it with all others.
Binding Staging::unused() {
  if (!unused_) unused_ = make_buffer(256);
  return {.buffer = unused_};
}

Staging::StagedTensor Staging::stage(const Tensor& like) {
  Tensor on_host = row_major_like(like);
  const auto [binding, memory] = allocate(row_major_bytes(on_host));
  on_host.data = memory;
  on_host.owner = binding.buffer;
  const TensorArgument argument = describe(on_host, 0, element_of(like.dtype));
  return {.operand = {.binding = binding, .argument = argument}, .on_host = on_host};
}

Operand Staging::input(const TensorRows& rows, int64_t copy_limit) {
  Tensor tensor = as_tensor(rows);
  if (!rows.data || tensor.size() == 0) return absent();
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

Operand Staging::output(const TensorRows& rows) {
  const Tensor tensor = as_tensor(rows);
  if (!rows.data || tensor.size() == 0) return absent();
  Operand operand;
  if (is_host(tensor.device)) {
    const StagedTensor staged = stage(tensor);
    outputs_.push_back({.callers = tensor, .staged = staged.on_host});
    operand = staged.operand;
  } else {
    operand = operand_in_place(tensor);
  }
  operand.binding.is_written = true;
  return operand;
}

StoredOperand Staging::stored(const StoredRows& stored) {
  Binding scales = unused();
  if (stored.scale_buffer) {
    scales = {retain(stored.scale_buffer)};
  } else if (stored.scales) {
    scales = upload(std::span<const float>(stored.scales, stored.heads));
  } else if (info(stored.format).scaling != Scaling::kNone) {
    scales = upload<float>(std::vector(stored.heads, 1.0f));  // for a caller's pool that has none
  }
  const int64_t slots = stored.block_size;
  return {
      .codes = stored.code_buffer ? Binding{retain(stored.code_buffer)} : unused(),
      .scales = std::move(scales),
      .argument = {.start = stored.code_offset,
                   .block_gap = stored.block_stride - slots * stored.slot_stride,
                   .slot_stride = stored.slot_stride,
                   .head_stride = stored.head_stride,
                   .scale_start = stored.scale_offset / int64_t{sizeof(float)},
                   .scale_block_gap = stored.scale_block_stride - slots * stored.scale_slot_stride,
                   .scale_slot_stride = stored.scale_slot_stride,
                   .block_size = static_cast<int32_t>(slots),
                   .rotated = stored.rotated,
                   .cohorts = stored.cohorts}};
}

void Staging::fill_outputs() {
  for (const Output& output : std::exchange(outputs_, {})) copy_host(output.callers, output.staged);
}

int64_t Staging::used_bytes() const {
  int64_t bytes = 0;
  for (const Chunk& chunk : chunks_) bytes += chunk.is_free() ? 0 : chunk.used;
  return bytes;
}

std::vector<Object> Staging::buffers() const {
  std::vector<Object> all;
  if (unused_) all.push_back(unused_);
  for (const Chunk& chunk : chunks_) all.push_back(chunk.buffer);
  return all;
}

void Staging::trim(int64_t kept_bytes) noexcept {
  std::erase_if(chunks_, [&](const Chunk& chunk) {
    if (!chunk.is_free()) return false;
    if (chunk.size > kept_bytes) return true;
    kept_bytes -= chunk.size;
    return false;
  });
}

}  // namespace kvx::metal
