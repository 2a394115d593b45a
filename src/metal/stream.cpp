#include "metal/stream.h"

#include <algorithm>
#include <cstdio>

#include "backend/checks.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"
#include "metal/memory.h"

namespace kvx::metal {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;
constexpr int64_t kMostPendingBytes = 16 << 20;
constexpr int64_t kMostPendingLaunches = 1024;

TensorArgument describe(const Tensor& tensor, int64_t offset, int64_t type) {
  const auto stride = [&](int axis) {
    return tensor.shape[axis] > 1 ? tensor.strides[axis] * tensor.dtype.bytes() : 0;
  };
  return {offset, stride(0), stride(1), stride(2), stride(3), type};
}

// The offset goes to the kernel, not into the binding, as strides may be negative.
Operand in_place(const Tensor& tensor) {
  check_within_buffer(tensor);
  return {{tensor.data}, describe(tensor, tensor.byte_offset, element_of(tensor.dtype)), true};
}

}  // namespace

Tensor move_to_host(TensorRows& rows) {
  if (!rows.data || rows.device.device_type == kDLCPU) return {};
  const Tensor readable = readable_on_host(as_tensor(rows));
  rows.data = readable.data;
  rows.byte_offset = readable.byte_offset;
  rows.device = readable.device;
  return readable;
}

std::pair<Binding, std::byte*> Stream::take(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), 64);
  if (chunks_.empty() || chunk_used_ + bytes > chunks_.back().size) {
    const int64_t size = std::max(bytes, kChunkBytes);
    Object buffer = make_buffer(size);
    std::byte* const memory = contents(buffer.get());
    chunks_.push_back({std::move(buffer), memory, size});
    chunk_used_ = 0;
  }
  const int64_t offset = chunk_used_;
  chunk_used_ += bytes;
  taken_ += bytes;
  return {{chunks_.back().buffer.get(), offset}, chunks_.back().memory + offset};
}

// Metal wants a buffer for every argument, used or not.
Operand Stream::absent() { return {take(0).first, {.type = kAbsent}}; }

std::pair<Operand, Tensor> Stream::stand_in(const Tensor& tensor, int64_t type) {
  Tensor compact = row_major_like(tensor);
  const auto [binding, memory] = take(row_major_bytes(compact));
  compact.data = memory;
  return {{binding, describe(compact, 0, type)}, compact};
}

Operand Stream::input(const TensorRows& rows, int64_t copy_limit) {
  Tensor tensor = as_tensor(rows);
  if (!rows.data || tensor.size() == 0) return absent();
  if (tensor.device.device_type == kDLMetal) {
    const bool small = tensor.size() * tensor.dtype.bytes() <= copy_limit;
    const std::optional<Tensor> view = small ? host_view(tensor) : std::nullopt;
    if (!view) return in_place(tensor);
    tensor = *view;
  }
  const auto [operand, compact] = stand_in(tensor, element_of(tensor.dtype));
  copy_host(compact, tensor);
  return operand;
}

Operand Stream::output(const TensorRows& rows) {
  const Tensor tensor = as_tensor(rows);
  if (!rows.data || tensor.size() == 0) return absent();
  if (tensor.device.device_type == kDLMetal) return in_place(tensor);
  const auto [operand, compact] = stand_in(tensor, element_of(tensor.dtype));
  outputs_.emplace_back(tensor, compact);
  return operand;
}

PoolOperand Stream::pool(const StoredRows& pool) {
  const std::span<const float> static_scales(pool.scales, pool.scales ? pool.heads : 0);
  return {pool.code_buffer ? Binding{pool.code_buffer} : take(0).first,
          pool.scale_buffer ? Binding{pool.scale_buffer} : upload(static_scales),
          {pool.slot_stride, static_cast<int32_t>(pool.scale_slot_stride), pool.rotated}};
}

void Stream::lose_planes(const char* reason) noexcept {
  if (!lost_) std::snprintf(loss_, sizeof loss_, "%s", reason);
  lost_ = true;
}

void Stream::check_planes() const {
  if (!lost_) return;
  fail<DeviceError>(loss_, " Stored tokens were lost with it: call cache.clear(), and store them",
                    " again.");
}

void Stream::reset() noexcept {
  try {
    commands_.wait();
  } catch (...) {
    // Whatever failed is being dropped.
  }
  recycle();
  chunks_.clear();
  lost_ = false;
}

void Stream::recycle() noexcept {
  outputs_.clear();
  std::erase_if(chunks_, [](const Chunk& chunk) { return chunk.size > kChunkBytes; });
  chunks_.resize(std::min<size_t>(chunks_.size(), 1));
  chunk_used_ = taken_ = launches_ = 0;
  trusted_writes_ = false;
}

void Stream::wait() {
  try {
    commands_.wait();
  } catch (const std::exception& error) {
    if (trusted_writes_) lose_planes(error.what());
    recycle();
    check_planes();
    fail<DeviceError>(error.what(), " The cache is as it was before this call.");
  }
  for (const auto& [to, from] : outputs_) copy_host(to, from);
  recycle();
  check_planes();
}

bool Stream::is_full() const {
  return taken_ > kMostPendingBytes || launches_ > kMostPendingLaunches;
}

}  // namespace kvx::metal
