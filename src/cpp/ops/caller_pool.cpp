#include "ops/caller_pool.h"

#include "backend/limits.h"
#include "formats/table.h"
#include "ops/pool_format.h"

namespace kvx::ops {
namespace {

void check_geometry(const char* name, const Tensor& codes, int64_t dim) {
  const int64_t blocks = codes.shape[0];
  const int64_t block_size = codes.shape[1];
  const int64_t heads = codes.shape[2];
  if (blocks > kMaxBlocks || block_size < 1 || block_size > kMaxTokens || heads < 1 ||
      heads > kMaxHeads || dim < 1 || dim > kMaxDim) {
    fail("paged_attention: ", name, " has shape ", shape_text(codes),
         " but needs a block size of 1 or more, 1 to ", kMaxHeads, " heads and a size from 1 to ",
         kMaxDim, ".");
  }
  if (dim > 1 && codes.strides[3] != 1 && codes.size() > 0) {
    fail("paged_attention: the last axis of ", name, " has stride ", codes.strides[3],
         ", but the kernels read rows in place. Make that axis contiguous.");
  }
}

// Kernels that take a buffer's handle count slots in 32 bits, and trust the pool to lie within it.
void check_buffer(const char* name, const Tensor& tensor, int64_t slots) {
  if (!has_buffer_handles(tensor.device)) return;
  host_view(tensor);  // This throws for a tensor that reaches past its buffer.
  if (slots <= INT32_MAX) return;
  fail("paged_attention: ", name, " has ", slots, " slots, but the limit on ",
       device_text(tensor.device), " is ", INT32_MAX, ". Pass a part of it.");
}

}  // namespace

CallerPool::CallerPool(const OpChecks& checks, const char* name, const Tensor& pool,
                       std::optional<Format> named_format, int64_t query_dim,
                       const char* scale_name, const Tensor* scale) {
  checks.resident(name, pool);
  checks.axes(name, pool, 4, "(blocks, block_size, heads, dim)");
  const FormatInfo& format = named_format ? info(*named_format) : format_of(checks, name, pool);
  const Tensor codes = named_format ? as_codes(checks, name, pool, *named_format) : pool;
  const int64_t dim = dim_of_rows(codes.shape[3], format.format, query_dim);
  if (dim == 0 && pool.shape[3] > 0) {
    fail("paged_attention: the rows of ", name, " have ", pool.shape[3], " bytes, but ",
         format.name, " takes ", format.group_bytes, " for each ", kGroupValues,
         " values. Check the format.");
  }
  check_geometry(name, codes, dim);
  const Scaling refused = scale ? Scaling::kNone : Scaling::kPerToken;
  if (format.scaling == refused) {
    fail("paged_attention: ", name, " is ",
         named_format ? std::string(format.name) : codes.dtype.name(), ", which ",
         scale ? "takes no " : "needs ", scale_name, ". Scales are for int8 and fp8 pools.");
  }
  const int64_t heads = codes.shape[2];
  const int64_t code_bytes = codes.dtype.bytes();
  rows_ = {.format = format.format,
           .heads = static_cast<int>(heads),
           .dim = static_cast<int>(dim),
           .block_size = codes.shape[1],
           .block_stride = codes.strides[0] * code_bytes,
           .slot_stride = codes.strides[1] * code_bytes,
           .head_stride = (heads > 1 ? codes.strides[2] : codes.shape[3]) * code_bytes,
           .memory = checks.device};
  rows_.set_codes(codes);
  check_buffer(name, codes, codes.shape[0] * codes.shape[1]);
  if (scale) set_scales(checks, scale_name, *scale, codes.shape[0]);
}

void CallerPool::set_scales(const OpChecks& checks, const char* name, Tensor scale,
                            int64_t blocks) {
  const bool is_per_token = scale.ndim > 1;
  const Tensor wanted = is_per_token
                            ? Tensor(nullptr, kFloat32, {blocks, rows_.block_size, rows_.heads})
                            : Tensor(nullptr, kFloat32, {rows_.heads});
  scales_ = readable_scales(checks, name, scale, wanted);
  check_buffer(name, scales_, 0);
  rows_.set_scales(scales_);
  rows_.scale_block_stride = is_per_token ? scales_.strides[0] : 0;
  rows_.scale_slot_stride = is_per_token ? scales_.strides[1] : 0;
}

}  // namespace kvx::ops
