#include "ops/encoded_rows.h"

#include <cstring>

#include "backend/limits.h"
#include "ops/pool_format.h"

namespace kvx::ops {
namespace {

void check_encodable(const OpChecks& checks, const char* name, const Tensor& rows,
                     const FormatInfo& format) {
  checks.axes(name, rows, 3, "(rows, heads, dim)");
  checks.floats(name, rows);
  const int64_t dim = rows.shape[2];
  if (rows.shape[0] > kMaxTokens || rows.shape[1] < 1 || rows.shape[1] > kMaxHeads || dim < 1 ||
      dim > kMaxDim) {
    fail("store: ", name, " has shape ", shape_text(rows), " but needs at most ", kMaxTokens,
         " rows, 1 to ", kMaxHeads, " heads and a size from 1 to ", kMaxDim, ".");
  }
  if (!format.takes_size(dim)) {
    fail("store: ", format.name, " needs a multiple of ", kGroupValues, " values in a row, but ",
         name, " has ", dim, ". Choose another format.");
  }
}

void check_scale_suits(const SideNames& names, const FormatInfo& format, const Tensor* scale) {
  if (format.scaling == Scaling::kPerToken && !scale) {
    fail("store: the format of ", names.pool, " is ", format.name,
         ", which needs a plane of scales or static ones. Give ", names.scale, ", or use q8_0.");
  }
  if (format.scaling == Scaling::kNone && scale) {
    fail("store: the format of ", names.pool, " is ", format.name, ", which takes no ", names.scale,
         ". Scales are for int8 and fp8 pools.");
  }
  if (format.scaling == Scaling::kOne && scale && scale->ndim > 1) {
    fail("store: ", names.scale, " has shape ", shape_text(*scale), ", but ", format.name,
         " takes one number, or one for each head.");
  }
}

// Scales on a GPU are left unchecked, as reading them would wait for it.
void check_scale_values(const char* name, const Tensor& scale) {
  for (int64_t head = 0; is_host(scale.device) && head < scale.size(); ++head) {
    float value;
    const int64_t offset = scale.ndim == 0 ? 0 : head * scale.strides[0] * scale.dtype.bytes();
    std::memcpy(&value, scale.bytes() + offset, sizeof value);
    if (value >= kLeastScale && value <= kMostScale) continue;
    fail("store: ", name, " is ", value, " but must be a positive number from 1e-30 to 1e30.");
  }
}

// Returns one scale for each head, where the kernels can read them.
Tensor static_scales(const OpChecks& checks, const char* name, const Tensor* given, int64_t heads) {
  if (!given) {
    std::vector<float> ones(heads, 1);
    return copy_to(Tensor(ones.data(), kFloat32, {heads}), checks.device);
  }
  const Tensor scales = readable_scales(checks, name, *given, Tensor(nullptr, kFloat32, {heads}));
  check_scale_values(name, *given);
  return scales;
}

Tensor with_last_axis_of_one(Tensor tensor) {
  tensor.shape[tensor.ndim] = 1;
  tensor.strides[tensor.ndim] = 1;
  ++tensor.ndim;
  return tensor;
}

// Checks the caller's plane of scales, and makes room for those of the new rows.
RowsForPool token_scales(const OpChecks& checks, const char* name, const Tensor& plane,
                         const Tensor& rows, const Tensor& pool) {
  Tensor wanted = pool;
  wanted.ndim = std::clamp(pool.ndim - 1, 0, 3);
  checks.pool(name, plane);
  check_scale_type(checks, name, plane);
  checks.same_shape(name, plane, wanted);
  Tensor shape(nullptr, kFloat32, {rows.shape[0], rows.shape[1], 1});
  shape.device = checks.device;
  return {allocate_like(shape), with_last_axis_of_one(plane)};
}

}  // namespace

EncodedRows encode_rows(const OpChecks& checks, const SideNames& names, const Tensor& rows,
                        const Tensor& pool, std::optional<Format> format, const Tensor* scale) {
  const bool are_codes = rows.dtype == pool.dtype || !plain_format(rows.dtype);
  if (!format && are_codes) {
    if (!scale) return {{rows, pool}};
    fail("store: ", names.scale, " is given, but ", names.rows, " is ", rows.dtype.name(),
         " and so is copied as it is. Scales turn floats into int8 or fp8.");
  }
  const FormatInfo& known = format ? info(*format) : format_of(checks, names.pool, pool);
  check_encodable(checks, names.rows, rows, known);
  checks.resident(names.pool, pool);
  const Tensor pool_codes = as_codes(checks, names.pool, pool, known.format);
  check_scale_suits(names, known, scale);

  const int64_t count = rows.shape[0];
  const int64_t heads = rows.shape[1];
  const int64_t row_bytes = known.row_bytes(rows.shape[2]);
  Tensor shape(nullptr, known.code_type, {count, heads, row_bytes / known.code_type.bytes()});
  shape.device = checks.device;
  const Tensor codes = allocate_like(shape);

  EncodedRows encoded{{codes, pool_codes}};
  Tensor scales;
  if (scale && scale->ndim > 1) {
    encoded.scales = token_scales(checks, names.scale, *scale, rows, pool);
    scales = encoded.scales->rows;
  } else if (known.scaling != Scaling::kNone) {
    scales = static_scales(checks, names.scale, scale, heads);
  }
  if (count == 0) return encoded;

  // The codes are one block, which holds all the rows.
  const int32_t block = 0;
  const Segment segment{.blocks = &block, .end = count, .count = count, .batch = 0, .first = 0};
  StoredRows stored{.format = known.format,
                    .heads = static_cast<int>(heads),
                    .dim = static_cast<int>(rows.shape[2]),
                    .block_size = count,
                    .slot_stride = heads * row_bytes,
                    .head_stride = row_bytes,
                    .scale_slot_stride = encoded.scales ? heads : 0,
                    .memory = checks.device};
  stored.set_codes(codes);
  stored.set_scales(scales);
  get_device(checks.device)
      .operations()
      ->encode({.keys = stored,
                .values = {.block_size = count},
                .k = as_rows(rows),
                .v = as_rows(rows),
                .segments = {&segment, 1}});
  return encoded;
}

}  // namespace kvx::ops
