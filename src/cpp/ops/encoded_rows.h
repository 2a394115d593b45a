#pragma once

#include <optional>

#include "ops/checks.h"

namespace kvx::ops {

// A caller's rows as the codes of a pool, ready to be copied into it.
struct EncodedRows {
  Tensor codes;
  Tensor pool;  // with the codes' dtype
};

// Encodes [rows, heads, dim] floats into new memory on the pool's device. Without a format, it
// returns both tensors as they are.
EncodedRows encode_rows(const OpChecks& checks, const char* name, const Tensor& rows,
                        const char* pool_name, const Tensor& pool, std::optional<Format> format);

}  // namespace kvx::ops
