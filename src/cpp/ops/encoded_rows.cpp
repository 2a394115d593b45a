#include "ops/encoded_rows.h"

#include "backend/limits.h"
#include "ops/pool_format.h"

namespace kvx::ops {
namespace {

void check_encodable(const OpChecks& checks, const char* name, const Tensor& rows,
                     const FormatInfo& format) {
  checks.axes(name, rows, 3, "(rows, heads, dim)");
  checks.floats(name, rows);
  if (format.scaling == Scaling::kPerToken) {
    fail("store: the format of ", name, " is ", format.name,
         ", which needs a plane of scales. Use q8_0, or store codes without a format.");
  }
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

}  // namespace

EncodedRows encode_rows(const OpChecks& checks, const char* name, const Tensor& rows,
                        const char* pool_name, const Tensor& pool, std::optional<Format> format) {
  if (!format) return {rows, pool};
  const FormatInfo& known = info(*format);
  check_encodable(checks, name, rows, known);
  checks.resident(pool_name, pool);
  const Tensor pool_codes = as_codes(checks, pool_name, pool, *format);

  const int64_t count = rows.shape[0];
  const int64_t heads = rows.shape[1];
  const int64_t row_bytes = known.row_bytes(rows.shape[2]);
  Tensor shape(nullptr, known.code_type, {count, heads, row_bytes / known.code_type.bytes()});
  shape.device = checks.device;
  const Tensor codes = allocate_like(shape);
  if (count == 0) return {codes, pool_codes};

  Tensor scales;
  if (known.scaling == Scaling::kOne) {
    std::vector<float> ones(heads, 1);
    scales = copy_to(Tensor(ones.data(), kFloat32, {heads}), checks.device);
  }
  // The codes are one block, which holds all the rows.
  const int32_t block = 0;
  const Segment segment{.blocks = &block, .end = count, .count = count, .batch = 0, .first = 0};
  StoredRows stored{.format = *format,
                    .heads = static_cast<int>(heads),
                    .dim = static_cast<int>(rows.shape[2]),
                    .block_size = count,
                    .slot_stride = heads * row_bytes,
                    .head_stride = row_bytes,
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
  return {codes, pool_codes};
}

}  // namespace kvx::ops
