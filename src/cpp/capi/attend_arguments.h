#pragma once

#include <optional>

#include "cache/attend/tensor_options.h"
#include "capi/call.h"

namespace kvx::capi {

// The queries and the options of any call that attends, as the C++ API takes them.
class AttendArguments {
 public:
  // `given` may be null. `cache_sparse` is what the cache was built with, if there is a cache.
  AttendArguments(const Call& call, const DLTensor* q, const DLTensor* out,
                  const kvx_attend_options* given,
                  const std::optional<SparseOptions>& cache_sparse = {});

  // Applies to_host_if_shared to every tensor, or only to the indices.
  void move_shared_tensors_to_host(bool only_indices);

  const Tensor& queries() const { return queries_; }
  const AttendOptions& options() const { return owned_.options; }

 private:
  Tensor queries_;
  core::OwnedAttendOptions owned_;
};

}  // namespace kvx::capi
