#include "metal/memory.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::metal {
namespace {

Tensor as_host(Tensor tensor, std::byte* start) {
  tensor.data = start;
  tensor.device = kHost;
  return tensor;
}

}  // namespace

Tensor allocate(const Tensor& like) {
  Tensor tensor = row_major_like(like);
  const Object buffer = make_buffer(row_major_bytes(tensor));
  tensor.data = buffer.get();
  tensor.device = kDevice;
  tensor.owner = buffer;
  return tensor;
}

void check_within_buffer(const Tensor& tensor) {
  if (tensor.size() == 0) return;
  const auto [low, high] = byte_range(tensor);
  const int64_t size = tensor.data ? buffer_bytes(tensor.data) : 0;
  if (low < 0 || high > size || low % tensor.dtype.bytes() != 0) {
    fail("a ", tensor.dtype.name(), " tensor covers the bytes ", low, " to ", high,
         " of a Metal buffer of ", size,
         ". It must lie within it, at a multiple of its element size: pass a copy.");
  }
}

std::optional<Tensor> host_view(const Tensor& tensor) {
  if (tensor.size() == 0) return as_host(tensor, nullptr);
  check_within_buffer(tensor);
  std::byte* const start = contents(tensor.data);
  if (!start) return std::nullopt;
  return as_host(tensor, start);
}

Tensor download(const Tensor& tensor) {
  // Metal copies between buffers in multiples of 4 bytes.
  const auto [low, high] = byte_range(tensor);
  const int64_t first = low / 4 * 4;
  const int64_t bytes = std::min(round_up(high, 4), buffer_bytes(tensor.data)) - first;
  const Object shared = make_buffer(bytes);
  Commands commands;
  commands.copy(shared.get(), {.buffer = tensor.data, .offset = first}, bytes);
  commands.wait();
  Tensor copy = as_host(tensor, contents(shared.get()));
  copy.byte_offset -= first;
  copy.read_only = true;
  copy.owner = shared;
  return copy;
}

Tensor readable_on_host(const Tensor& tensor) {
  if (is_host(tensor.device)) return tensor;
  const std::optional<Tensor> view = metal::host_view(tensor);
  return view ? *view : download(tensor);
}

}  // namespace kvx::metal
