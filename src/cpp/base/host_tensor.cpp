#include "base/host_tensor.h"

#include <cstring>
#include <new>
#include <utility>

#include "base/heap.h"

namespace kvx {
namespace {

void copy_axis(const Tensor& to, const Tensor& from, int axis, std::byte* target,
               const std::byte* source) {
  const int64_t item = from.dtype.bytes();
  if (axis == from.ndim) {
    std::memcpy(target, source, item);
  } else if (axis == from.ndim - 1 && to.strides[axis] == 1 && from.strides[axis] == 1) {
    std::memcpy(target, source, from.shape[axis] * item);
  } else {
    for (int64_t i = 0; i < from.shape[axis]; ++i) {
      copy_axis(to, from, axis + 1, target + i * to.strides[axis] * item,
                source + i * from.strides[axis] * item);
    }
  }
}

}  // namespace

std::pair<int64_t, int64_t> byte_range(const Tensor& tensor) {
  int64_t low = tensor.byte_offset;
  int64_t high = low + tensor.dtype.bytes();
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * tensor.dtype.bytes();
    if (reach < 0) {
      low += reach;
    } else {
      high += reach;
    }
  }
  return {low, high};
}

Tensor row_major_like(const Tensor& like) {
  Tensor tensor;
  tensor.dtype = like.dtype;
  tensor.ndim = like.ndim;
  tensor.shape = like.shape;
  tensor.set_row_major_strides();
  return tensor;
}

int64_t row_major_bytes(const Tensor& tensor) {
  int64_t bytes = 0;
  const bool overflows = __builtin_mul_overflow(tensor.size(), tensor.dtype.bytes(), &bytes);
  if (overflows || bytes > INT64_MAX / 2) throw std::bad_alloc();
  return bytes;
}

bool is_row_major(const Tensor& tensor) {
  const Tensor wanted = row_major_like(tensor);
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != wanted.strides[axis]) return false;
  }
  return true;
}

Tensor allocate_host(const Tensor& like) {
  Tensor tensor = row_major_like(like);
  std::shared_ptr<void> memory = allocate_bytes(row_major_bytes(tensor));
  tensor.data = memory.get();
  tensor.owner = std::move(memory);
  return tensor;
}

void copy_host(const Tensor& to, const Tensor& from) {
  if (from.size() > 0) copy_axis(to, from, 0, to.bytes(), from.bytes());
}

Tensor clone_host(const Tensor& tensor) {
  Tensor clone = allocate_host(tensor);
  copy_host(clone, tensor);
  return clone;
}

bool may_overlap(const Tensor& tensor, const void* start, size_t bytes) {
  if (bytes == 0 || tensor.size() == 0) return false;
  const auto [low, high] = byte_range(tensor);
  const auto data = reinterpret_cast<uintptr_t>(tensor.data);
  const auto other = reinterpret_cast<uintptr_t>(start);
  return data + low < other + bytes && other < data + high;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (b.size() == 0 || a.device.device_type != b.device.device_type) return false;
  if (has_buffer_handles(a.device) && a.data != b.data) return false;
  const auto [low, high] = byte_range(b);
  const auto start = reinterpret_cast<uintptr_t>(b.data) + low;
  return may_overlap(a, reinterpret_cast<const void*>(start), high - low);
}

}  // namespace kvx
