// ops::merge_attention and ops::rotate, which work on rows and take no pools.
#include <algorithm>

#include "backend/limits.h"
#include "cache/attend/attend_call.h"
#include "kvx/ops.h"
#include "ops/checks.h"

namespace kvx::ops {
namespace {

int checked_width(const char* operation, const char* name, const Tensor& tensor) {
  const int64_t dim = tensor.ndim ? tensor.shape[tensor.ndim - 1] : 0;
  if (dim >= 1 && dim <= kMaxDim) return static_cast<int>(dim);
  fail(operation, ": ", name, " has shape ", shape_text(tensor),
       " but its last axis must have a size from 1 to ", kMaxDim, ".");
}

}  // namespace

Attention merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses) {
  Device& device = device_for(outs.empty() ? nullptr : &outs[0]);
  const OpChecks checks("merge_attention", device);
  if (outs.empty() || outs.size() != lses.size()) {
    fail("merge_attention: there are ", outs.size(), " outs and ", lses.size(),
         " lses. Give at least one out, and an lse for each.");
  }
  const int dim = checked_width("merge_attention", "outs[0]", outs[0]);
  checks.axes("outs[0]", outs[0], std::clamp(outs[0].ndim, 2, 4),
              "((batch,) (queries,) heads, dim)");
  const Attention shapes = core::result_shapes(outs[0], dim);
  std::vector<TensorRows> out_rows;
  std::vector<TensorRows> lse_rows;
  for (size_t i = 0; i < outs.size(); ++i) {
    const std::string out = entry_name("outs", i);
    const std::string lse = entry_name("lses", i);
    checks.floats(out.c_str(), outs[i]);
    checks.same_shape(out.c_str(), outs[i], shapes.out);
    checks.numbers(lse.c_str(), lses[i]);
    checks.same_shape(lse.c_str(), lses[i], *shapes.lse);
    out_rows.push_back(as_rows(outs[i]));
    lse_rows.push_back(as_head_numbers(lses[i]));
  }
  Attention result{allocate_like(shapes.out), allocate_like(*shapes.lse)};
  const MergeJob job{out_rows, lse_rows, as_rows(result.out), as_head_numbers(*result.lse), dim};
  device.operations()->merge(job);
  return result;
}

Tensor rotate(const Tensor& x) {
  Device& device = device_for(&x);
  const OpChecks checks("rotate", device);
  checks.floats("x", x);
  checked_width("rotate", "x", x);
  Tensor result = copy_to(x, checks.device);
  device.operations()->rotate(result);
  return result;
}

}  // namespace kvx::ops
