// The one place where kvx_attend_options becomes AttendOptions.
#include "capi/attend_arguments.h"

#include "cache/sparse/sparse_override.h"

namespace kvx::capi {

AttendArguments::AttendArguments(const Call& call, const DLTensor* q, const DLTensor* out,
                                 const kvx_attend_options* given,
                                 const std::optional<SparseOptions>& cache_sparse)
    : queries_(call.tensor("q", q)) {
  owned_.set(*core::find_tensor_option("out"), call.tensor("out", out));
  const kvx_attend_options fields = call.optional_options("options", given, kvx_attend_defaults());
  for (const core::TensorOption& option : core::kTensorOptions) {
    const DLTensor* const tensor = option.c_field ? fields.*option.c_field : nullptr;
    if (tensor) owned_.set(option, call.tensor(option.name, tensor));
  }

  AttendOptions& options = owned_.options;
  options.causal = fields.causal != 0;
  options.dense = fields.dense != 0;
  options.importance = fields.importance != 0;
  if (fields.scale) options.scale = *fields.scale;
  options.softcap = unless(fields.softcap, 0);
  options.alibi = unless(fields.alibi, 0);
  if (fields.sparse) {
    const SparseOptions sparse = call.sparse(fields.sparse);
    options.sparse = core::checked_override(call.function(), sparse, cache_sparse);
  }
}

void AttendArguments::move_shared_tensors_to_host(bool only_indices) {
  if (!only_indices) queries_ = to_host_if_shared(queries_);
  for (const core::TensorOption& option : core::kTensorOptions) {
    if (only_indices && option.role != core::TensorRole::kHostIndices) continue;
    const Tensor* const tensor = owned_.options.*option.member;
    if (tensor) owned_.set(option, to_host_if_shared(*tensor));
  }
}

}  // namespace kvx::capi
