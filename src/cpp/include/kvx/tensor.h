#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>

#include "dlpack/dlpack.h"
#include "kvx/export.h"

namespace kvx {

// An element type, by DLPack's code and width.
struct KVX_API DType {
  uint8_t code = kDLFloat;
  uint8_t bits = 32;

  constexpr int64_t bytes() const { return bits / 8; }
  std::string name() const;
  friend constexpr bool operator==(DType, DType) = default;
};

inline constexpr DType kFloat64{kDLFloat, 64};
inline constexpr DType kFloat32{kDLFloat, 32};
inline constexpr DType kFloat16{kDLFloat, 16};
inline constexpr DType kBFloat16{kDLBfloat, 16};
inline constexpr DType kFloat8{kDLFloat8_e4m3fn, 8};
inline constexpr DType kInt64{kDLInt, 64};
inline constexpr DType kInt32{kDLInt, 32};
inline constexpr DType kInt8{kDLInt, 8};
inline constexpr DType kUInt8{kDLUInt, 8};
inline constexpr DType kBool{kDLBool, 8};

// A strided view of memory. It keeps that memory alive only if it has an `owner`.
struct KVX_API Tensor {
  static constexpr int kMaxAxes = 16;

  Tensor() = default;
  // Describes row-major host memory, which stays the caller's.
  Tensor(void* memory, DType type, std::initializer_list<int64_t> sizes);
  // Describes the memory of a DLPack tensor, which stays the caller's.
  explicit Tensor(const DLTensor& tensor);

  void* data = nullptr;  // a buffer handle on some devices, hence the separate offset
  int64_t byte_offset = 0;
  DLDevice device{kDLCPU, 0};
  DType dtype;
  int ndim = 0;
  std::array<int64_t, kMaxAxes> shape{};
  std::array<int64_t, kMaxAxes> strides{};  // in elements; may be zero or negative
  bool read_only = false;
  std::shared_ptr<const void> owner;

  // Counts the elements.
  int64_t size() const;
  // Returns the first element's address. It is of no use on Metal, where `data` is a handle.
  std::byte* bytes() const { return static_cast<std::byte*>(data) + byte_offset; }
  void set_row_major_strides();
  void swap_axes(int a, int b);
};

}  // namespace kvx
