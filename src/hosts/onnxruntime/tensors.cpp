#include "hosts/onnxruntime/tensors.h"

#include <algorithm>
#include <memory>
#include <new>
#include <span>

#include "hosts/onnxruntime/errors.h"

namespace kvx::ort {
namespace {

std::string sizes_text(std::span<const int64_t> sizes) {
  std::string joined;
  for (const int64_t size : sizes) {
    if (!joined.empty()) joined += ", ";
    joined += size == kAny ? "any" : std::to_string(size);
  }
  return "(" + joined + ")";
}

std::span<const int64_t> sizes_of(const Tensor& tensor) {
  return std::span(tensor.shape).first(tensor.ndim);
}

}  // namespace

DType element_type(const abi::Api* api, const abi::TensorInfo* info) {
  abi::ElementType type;
  check(api, abi::GetTensorElementType(api, info, &type));
  switch (type) {
    case abi::ElementType::kFloat32:
      return kFloat32;
    case abi::ElementType::kFloat16:
      return kFloat16;
    case abi::ElementType::kBFloat16:
      return kBFloat16;
    case abi::ElementType::kFloat64:
      return kFloat64;
    case abi::ElementType::kBool:
      return kBool;
    case abi::ElementType::kInt8:
      return kInt8;
    case abi::ElementType::kUInt8:
      return kUInt8;
    case abi::ElementType::kInt32:
      return kInt32;
    case abi::ElementType::kInt64:
      return kInt64;
  }
  refuse("ONNX's element type ", static_cast<int>(type));
}

Tensor allocate(DType dtype, std::initializer_list<int64_t> shape) {
  // Rows that start on a cache line are read faster.
  constexpr std::align_val_t kAlignment{64};
  Tensor tensor(nullptr, dtype, shape);
  tensor.data = operator new(tensor.size() * dtype.bytes(), kAlignment);
  tensor.owner.reset(tensor.data, [](void* memory) { operator delete(memory, kAlignment); });
  return tensor;
}

Tensor narrow(Tensor tensor, int axis, int64_t first, int64_t count) {
  tensor.byte_offset += first * tensor.strides[axis] * tensor.dtype.bytes();
  tensor.shape[axis] = count;
  return tensor;
}

Tensor tokens_of(const Tensor& rows, int64_t sequence, int64_t first, int64_t count) {
  return narrow(narrow(rows, kBatch, sequence, 1), kTokens, first, count);
}

Tensor split_heads(const char* name, const Tensor& tensor, int64_t heads) {
  check_shape(name, tensor, {kAny, kAny, kAny}, "(batch, tokens, heads * head size)");
  const int64_t width = tensor.shape[2];
  if (width == 0 || width % heads != 0) {
    fail(name, " has shape ", shape_text(tensor), " but its last axis must hold ", heads,
         " heads of one size.");
  }
  return {tensor.data, tensor.dtype, {tensor.shape[0], tensor.shape[1], heads, width / heads}};
}

Tensor from_head_major(Tensor tensor) {
  tensor.swap_axes(kTokens, kHeads);
  return tensor;
}

std::byte* row_at(const Tensor& rows, int64_t token, int64_t head) {
  const int64_t elements = token * rows.strides[kTokens] + head * rows.strides[kHeads];
  return rows.bytes() + elements * rows.dtype.bytes();
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.bytes()); };
  const auto end = [&](const Tensor& x) { return begin(x) + x.size() * x.dtype.bytes(); };
  return std::max(begin(a), begin(b)) < std::min(end(a), end(b));
}

std::string shape_text(const Tensor& tensor) { return sizes_text(sizes_of(tensor)); }

void check_shape(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape,
                 const char* meaning) {
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  if (std::ranges::equal(sizes_of(tensor), shape, fits)) return;
  fail(name, " has shape ", shape_text(tensor), " but must be ", meaning, " = ", sizes_text(shape),
       ".");
}

}  // namespace kvx::ort
