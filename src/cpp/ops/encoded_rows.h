#pragma once

#include <optional>

#include "ops/checks.h"

namespace kvx::ops {

// What errors call the arguments of one side of a store.
struct SideNames {
  const char* rows;
  const char* pool;
  const char* scale;
};
inline constexpr SideNames kKeyNames{"k", "k_pool", "key_scale"};
inline constexpr SideNames kValueNames{"v", "v_pool", "value_scale"};

// Rows that are ready to be copied into a pool, which has their dtype.
struct RowsForPool {
  Tensor rows;
  Tensor pool;
};

struct EncodedRows {
  RowsForPool codes;
  std::optional<RowsForPool> scales = {};  // where each slot has its own
};

// Encodes [rows, heads, dim] floats into new memory on the pool's device. Rows that are codes
// already stay as they are. `scale` may be null.
EncodedRows encode_rows(const OpChecks& checks, const SideNames& names, const Tensor& rows,
                        const Tensor& pool, std::optional<Format> format, const Tensor* scale);

}  // namespace kvx::ops
