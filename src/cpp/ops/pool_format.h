// What a caller's pool holds, by its dtype or by the format that the caller names.
#pragma once

#include <optional>

#include "formats/table.h"
#include "ops/checks.h"

namespace kvx::ops {

// Returns the pool with the dtype of the format's codes. It must have that dtype, or be bytes.
Tensor as_codes(const OpChecks& checks, const char* name, const Tensor& pool, Format format);

// Returns how many values a row of `codes` holds, or 0 if no row of the format has its size. Where
// several sizes take the same bytes, it is `likely_dim`.
int64_t dim_of_rows(const Tensor& codes, Format format, int64_t likely_dim);

}  // namespace kvx::ops
