#include "ops/pool_format.h"

#include "backend/limits.h"

namespace kvx::ops {
namespace {

// Kernels load whole codes, and the float16 numbers in the headers of groups.
void check_alignment(const OpChecks& checks, const char* name, const Tensor& bytes,
                     const FormatInfo& format) {
  const int64_t unit = format.header_bytes > 0 ? kFloat16.bytes() : format.code_type.bytes();
  const int last = bytes.ndim - 1;
  bool is_aligned = reinterpret_cast<uintptr_t>(bytes.bytes()) % unit == 0;
  for (int axis = 0; axis < last; ++axis) {
    is_aligned &= bytes.shape[axis] <= 1 || bytes.strides[axis] % unit == 0;
  }
  const bool has_whole_codes = bytes.shape[last] % format.code_type.bytes() == 0;
  const bool is_contiguous = bytes.shape[last] <= 1 || bytes.strides[last] == 1;
  if (has_whole_codes && (bytes.size() == 0 || (is_aligned && is_contiguous))) return;
  fail(checks.operation, ": ", name, " has shape ", shape_text(bytes), ", but rows of ",
       format.name, " must be whole, contiguous, and start at multiples of ", unit,
       " bytes. Pass a contiguous pool.");
}

}  // namespace

const FormatInfo& format_of(const OpChecks& checks, const char* name, const Tensor& pool) {
  for (const FormatInfo& format : kFormats) {
    if (format.code_type == pool.dtype && format.row_shape == RowShape::kAnySize) return format;
  }
  fail<TypeError>(checks.operation, ": ", name, " is ", pool.dtype.name(),
                  " but must be float32, float16, bfloat16, int8 or float8_e4m3fn. View it as one, "
                  "or name its format.");
}

Tensor as_codes(const OpChecks& checks, const char* name, const Tensor& pool, Format format) {
  const FormatInfo& known = info(format);
  if (known.is_centred()) {
    fail(checks.operation, ": the format of ", name, " is ", known.name,
         ", whose rows need their neighbours and their sequence. Use a Cache, or q4_0 or int4.");
  }
  if (pool.dtype != kUInt8) {
    if (pool.dtype == known.code_type) return pool;
    fail<TypeError>(checks.operation, ": ", name, " is ", pool.dtype.name(), " but must be ",
                    known.code_type == kUInt8 ? "" : known.code_type.name() + " or ",
                    "uint8 to hold ", known.name, ". View it as that.");
  }
  if (pool.ndim == 0) return pool;
  check_alignment(checks, name, pool, known);
  const int last = pool.ndim - 1;
  Tensor codes = pool;
  codes.dtype = known.code_type;
  codes.shape[last] /= codes.dtype.bytes();
  for (int axis = 0; axis < last; ++axis) codes.strides[axis] /= codes.dtype.bytes();
  return codes;
}

int64_t dim_of_rows(int64_t size, Format format, int64_t likely_dim) {
  const FormatInfo& known = info(format);
  if (known.row_shape == RowShape::kAnySize) return size;
  const bool is_possible = likely_dim >= 1 && likely_dim <= kMaxDim && known.takes_size(likely_dim);
  if (is_possible && known.row_bytes(likely_dim) == size) return likely_dim;
  return size % known.group_bytes == 0 ? size / known.group_bytes * kGroupValues : 0;
}

void check_scale_type(const OpChecks& checks, const char* name, const Tensor& scale) {
  if (scale.dtype == kFloat32) return;
  fail<TypeError>(checks.operation, ": ", name, " is ", scale.dtype.name(),
                  " but must be float32.");
}

Tensor readable_scales(const OpChecks& checks, const char* name, Tensor scale,
                       const Tensor& wanted) {
  checks.reachable(name, scale);
  check_scale_type(checks, name, scale);
  const int64_t heads = wanted.shape[wanted.ndim - 1];
  if (scale.ndim <= 1 && scale.size() == 1) {
    scale.ndim = 1;
    scale.shape[0] = heads;
    scale.strides[0] = 0;
  }
  checks.same_shape(name, scale, wanted);
  const bool has_adjacent_heads = heads == 1 || scale.strides[scale.ndim - 1] == 1;
  const bool is_aligned = reinterpret_cast<uintptr_t>(scale.bytes()) % sizeof(float) == 0;
  const bool is_readable =
      has_adjacent_heads && is_aligned && same_device(scale.device, checks.device);
  return is_readable ? scale : copy_to(scale, checks.device);
}

}  // namespace kvx::ops
