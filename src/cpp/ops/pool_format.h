// What a caller's pool holds, by its dtype or by the format that the caller names.
#pragma once

#include <optional>

#include "formats/table.h"
#include "ops/checks.h"

namespace kvx::ops {

// Returns the format that a pool's dtype stands for.
const FormatInfo& format_of(const OpChecks& checks, const char* name, const Tensor& pool);

// Returns the pool with the dtype of the format's codes. It must have that dtype, or be bytes.
Tensor as_codes(const OpChecks& checks, const char* name, const Tensor& pool, Format format);

// Returns how many values a row of `size` codes holds, or 0 if no row of the format has that size.
// Where several take the same bytes, it is `likely_dim`.
int64_t dim_of_rows(int64_t size, Format format, int64_t likely_dim);

void check_scale_type(const OpChecks& checks, const char* name, const Tensor& scale);
// Returns the scales with the shape of `wanted`, as a copy if the kernels cannot read them as they
// are. One number serves every head.
Tensor readable_scales(const OpChecks& checks, const char* name, Tensor scale,
                       const Tensor& wanted);

}  // namespace kvx::ops
