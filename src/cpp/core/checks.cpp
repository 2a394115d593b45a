#include "core/checks.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdlib>

#include "core/limits.h"
#include "core/message.h"
#include "formats/table.h"

namespace kvx::core {
namespace {

// Size and byte stride of an axis counted from the end. Absent and single ones broadcast.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

Axis axis_from_end(const Tensor& tensor, int place) {
  const int axis = tensor.ndim - place;
  if (axis < 0 || tensor.shape[axis] == 1) return {};
  return {tensor.shape[axis], tensor.strides[axis] * tensor.dtype.bytes()};
}

bool is_number_type(DType dtype) { return plain_format(dtype) || dtype == kFloat64; }

}  // namespace

Rows as_rows(const Tensor& tensor) {
  return {tensor.data,
          tensor.byte_offset,
          tensor.dtype,
          axis_from_end(tensor, 4).stride,
          axis_from_end(tensor, 3).stride,
          axis_from_end(tensor, 2).stride,
          axis_from_end(tensor, 1).stride};
}

void Checks::reachable(const char* name, const Tensor& tensor) const {
  if (tensor.device.device_type != device.device_type) {
    fail<DeviceError>(operation, ": ", name, " is on ", device_text(tensor.device),
                      " but must be on ", device_text(device), ". Move it there first.");
  }
  if (!tensor.data && tensor.size() > 0) {
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but no data.");
  }
}

void Checks::floats(const char* name, const Tensor& tensor) const {
  reachable(name, tensor);
  if (!plain_format(tensor.dtype)) {
    fail<TypeError>(operation, ": ", name, " is ", tensor.dtype.name(),
                    " but must be float32, float16 or bfloat16. Cast it first.");
  }
}

void Checks::writable(const char* name, const Tensor& tensor) const {
  if (tensor.read_only) {
    fail(operation, ": ", name, " is read-only, as all MLX and JAX arrays are.",
         " Pass a writable numpy array or torch tensor.");
  }
  if (tensor.size() == 0) return;
  // Each axis must step over all that the finer axes reach.
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const int64_t step = std::abs(tensor.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < tensor.ndim; ++other) {
      const int64_t other_step = std::abs(tensor.strides[other]);
      if (other != axis && other_step <= step) reach += (tensor.shape[other] - 1) * other_step;
    }
    if (tensor.shape[axis] > 1 && step <= reach) {
      fail(operation, ": elements of ", name, " share memory (axis ", axis, " has stride ",
           tensor.strides[axis], "). Pass a tensor that is not broadcast.");
    }
  }
}

void Checks::token_shape(const char* name, const Tensor& tensor, int layer,
                         std::optional<int64_t> batch, int64_t heads, int64_t dim,
                         bool any_group) const {
  const auto fits_heads = [&](int64_t count) {
    return any_group ? count > 0 && count % heads == 0 && count <= kMaxHeads : count == heads;
  };
  const int token_axis = batch ? 1 : 0;
  const bool rest_fits = tensor.ndim == token_axis + 3 && tensor.shape[token_axis + 2] == dim &&
                         (!batch || tensor.shape[0] == *batch);
  if (rest_fits && fits_heads(tensor.shape[token_axis + 1])) {
    if (tensor.shape[token_axis] <= kMaxTokens) return;
    fail(operation, ": ", name, " has ", tensor.shape[token_axis], " tokens, but the limit is ",
         kMaxTokens, ".");
  }
  const char* hint = "";
  if (rest_fits && fits_heads(tensor.shape[token_axis])) {
    hint = batch ? " If it is (batch, heads, tokens, dim), swap the middle two axes."
                 : " If it is (heads, tokens, dim), swap the first two axes.";
  } else if (batch && tensor.ndim == 3) {
    hint = " If it is packed, pass counts=.";
  } else if (!batch && tensor.ndim == 4) {
    hint = " A batch axis needs cache.batch(sequences), and no counts=.";
  } else if (tensor.ndim == token_axis + 2) {
    hint = " One token still needs a token axis.";
  }
  fail(operation, ": ", name, " has shape ", shape_text(tensor), " but layer ", layer, " takes (",
       batch ? text(*batch, ", ") : "", "tokens, ",
       any_group ? text("a multiple of ", heads, " up to ", kMaxHeads) : text(heads), ", ", dim,
       ").", hint);
}

void Checks::add_numbers(AttendJob& job, const AttendOptions& options) const {
  const double scale = options.scale.value_or(1 / std::sqrt(job.keys.dim));
  if (!(std::abs(scale) <= FLT_MAX)) {
    fail(operation, ": scale is ", scale, " but must be a finite float32 number.");
  }
  if (options.softcap && !(*options.softcap >= 1e-30 && *options.softcap <= 1e30)) {
    fail(operation, ": softcap is ", *options.softcap,
         " but must be a positive number from 1e-30 to 1e30. Leave it out for no cap.");
  }
  job.causal = options.causal;
  job.scale = static_cast<float>(scale);
  job.softcap = static_cast<float>(options.softcap.value_or(0));
}

void Checks::add_sink_logits(AttendJob& job, const Tensor& logits) const {
  reachable("sink_logits", logits);
  if (!is_number_type(logits.dtype)) {
    fail<TypeError>(operation, ": sink_logits is ", logits.dtype.name(), " but must hold floats.");
  }
  if (logits.ndim != 1 || logits.shape[0] != job.query_heads) {
    fail(operation, ": sink_logits has shape ", shape_text(logits), " but must be (",
         job.query_heads, ",): one for each query head.");
  }
  job.sink_logits = as_rows(logits);
  std::swap(job.sink_logits.head_stride, job.sink_logits.dim_stride);
}

void Checks::add_mask(AttendJob& job, const Tensor& mask, bool batched) const {
  reachable("mask", mask);
  if (mask.dtype != kBool && !is_number_type(mask.dtype)) {
    fail<TypeError>(operation, ": mask is ", mask.dtype.name(),
                    " but must be bool (True = visible) or hold floats to add. Cast it first.");
  }
  int64_t queries = 0, tokens = 0;
  for (const Segment& segment : job.segments) {
    queries = std::max(queries, segment.count);
    tokens = std::max(tokens, segment.end);
  }
  const Axis batch = axis_from_end(mask, 4), head = axis_from_end(mask, 3);
  const Axis query = axis_from_end(mask, 2), token = axis_from_end(mask, 1);
  const auto fits = [](Axis axis, int64_t size) { return axis.size == 1 || axis.size == size; };
  if (!(batched ? mask.ndim == 4 : mask.ndim == 2 || mask.ndim == 3) ||
      !fits(batch, std::ssize(job.segments)) || !fits(head, job.query_heads) ||
      !fits(query, queries) || token.size > tokens) {
    const std::string last_axes = text(queries, ", at most ", tokens, ")");
    fail(operation, ": mask has shape ", shape_text(mask), " but must be ",
         batched ? text("(batch, heads, queries, tokens) = (", job.segments.size(), ", ")
                 : text("(queries, tokens) = (", last_axes, " or (heads, queries, tokens) = ("),
         job.query_heads, ", ", last_axes, ". Any axis but the last may also be 1.");
  }
  job.mask = {mask.data,    mask.byte_offset, mask.dtype,  batch.stride,
              query.stride, head.stride,      token.stride};
  job.mask_queries = queries;
  job.mask_tokens = token.size;
}

}  // namespace kvx::core
