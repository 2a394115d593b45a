#pragma once

#include "backend/jobs.h"
#include "ops/checks.h"

namespace kvx::ops {

// Checks a caller's pool and its scales, and describes them to the attention kernels.
class CallerPool {
 public:
  // `pool` is [blocks, block_size, heads, row]. `scale` may be null. `query_dim` settles the size
  // of a row where its bytes do not.
  CallerPool(const OpChecks& checks, const char* name, const Tensor& pool,
             std::optional<Format> named_format, int64_t query_dim, const char* scale_name,
             const Tensor* scale);

  // The result points into this object.
  const StoredRows& rows() const { return rows_; }

 private:
  void set_scales(const OpChecks& checks, const char* name, Tensor scale, int64_t blocks);

  StoredRows rows_;
  Tensor scales_;  // the caller's, or a copy that the kernels can read
};

}  // namespace kvx::ops
