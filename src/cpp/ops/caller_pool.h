#pragma once

#include "backend/jobs.h"
#include "ops/checks.h"

namespace kvx::ops {

// Checks a caller's pool and its scales, and describes them to the attention kernels.
class CallerPool {
 public:
  // `codes` is [blocks, block_size, heads, dim]. `scale` may be null.
  CallerPool(const OpChecks& checks, const char* name, const Tensor& codes, const char* scale_name,
             const Tensor* scale);

  // The result points into this object.
  const StoredRows& rows() const { return rows_; }

 private:
  void set_scales(const OpChecks& checks, const char* name, Tensor scale, int64_t blocks);

  StoredRows rows_;
  Tensor scales_;  // the caller's, or a copy that the kernels can read
};

}  // namespace kvx::ops
