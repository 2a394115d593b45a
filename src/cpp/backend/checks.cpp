#include "backend/checks.h"

#include <algorithm>
#include <cstdlib>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"

namespace kvx {

TensorRows as_rows(const Tensor& tensor, Axis batch, Axis token, Axis head, Axis dim) {
  return {
      tensor.data,  tensor.byte_offset, tensor.dtype, batch.stride,
      token.stride, head.stride,        dim.stride,   {batch.size, token.size, head.size, dim.size},
      tensor.device};
}

TensorRows as_rows(const Tensor& tensor) {
  return as_rows(tensor, axis_from_end(tensor, 4), axis_from_end(tensor, 3),
                 axis_from_end(tensor, 2), axis_from_end(tensor, 1));
}

TensorRows as_head_numbers(const Tensor& tensor) {
  return as_rows(tensor, axis_from_end(tensor, 3), axis_from_end(tensor, 2),
                 axis_from_end(tensor, 1), {});
}

Tensor as_tensor(const TensorRows& rows) {
  const int64_t strides[] = {rows.batch_stride, rows.token_stride, rows.head_stride,
                             rows.dim_stride};
  Tensor tensor;
  tensor.data = rows.data;
  tensor.byte_offset = rows.byte_offset;
  tensor.device = rows.device;
  tensor.dtype = rows.dtype;
  tensor.ndim = 4;
  for (int axis = 0; axis < 4; ++axis) {
    tensor.shape[axis] = strides[axis] ? rows.sizes[axis] : std::min<int64_t>(rows.sizes[axis], 1);
    tensor.strides[axis] = strides[axis] / rows.dtype.bytes();
  }
  return tensor;
}

void Checks::numbers(const char* name, const Tensor& tensor) const {
  reachable(name, tensor);
  if (!plain_format(tensor.dtype) && tensor.dtype != kFloat64) {
    fail<TypeError>(operation, ": ", name, " is ", tensor.dtype.name(), " but must hold floats.");
  }
}

void Checks::reachable(const char* name, const Tensor& tensor) const {
  Checks{operation, tensor.device.device_type == kDLCPU ? tensor.device : device}.resident(name,
                                                                                           tensor);
}

void Checks::resident(const char* name, const Tensor& tensor) const {
  if (!same_device(tensor.device, device)) {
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
  fail(operation, ": ", name, " has shape ", shape_text(tensor), " but ",
       layer < 0 ? "k_pool" : text("layer ", layer), " takes (", batch ? text(*batch, ", ") : "",
       "tokens, ", any_group ? text("a multiple of ", heads, " up to ", kMaxHeads) : text(heads),
       ", ", dim, ").", hint);
}

void Checks::range(int64_t start, int64_t stop, int layer, int64_t held, const char* unit) const {
  if (start >= 0 && start <= stop && stop <= held) return;
  fail<std::out_of_range>(operation, ": start is ", start, " and stop is ", stop, ", but layer ",
                          layer, " holds ", held, " ", unit, ". Keep 0 <= start <= stop <= ", held,
                          ".");
}

void Checks::same_shape(const char* name, const Tensor& tensor, const Tensor& wanted) const {
  if (!std::ranges::equal(std::span(tensor.shape).first(tensor.ndim),
                          std::span(wanted.shape).first(wanted.ndim))) {
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but must have shape ",
         shape_text(wanted), ".");
  }
}

void Checks::integers(const char* name, const Tensor& tensor) const {
  reachable(name, tensor);
  // An empty list has no type to go by.
  if (tensor.dtype != kInt32 && tensor.dtype != kInt64 && tensor.size() > 0) {
    fail<TypeError>(operation, ": ", name, " is ", tensor.dtype.name(),
                    " but must be int32 or int64. Cast it first.");
  }
}

void Checks::append_integers(const char* name, const Tensor& tensor,
                             std::vector<int64_t>& values) const {
  Checks{operation, {kDLCPU, 0}}.integers(name, tensor);
  if (tensor.size() > kMaxTokens) {
    fail(operation, ": ", name, " has ", tensor.size(), " entries, but the limit is ", kMaxTokens,
         ".");
  }
  const auto append_axis = [&](const auto& self, int axis, const std::byte* at) -> void {
    if (axis == tensor.ndim) return values.push_back(load_integer(at, tensor.dtype));
    for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
      self(self, axis + 1, at + i * tensor.strides[axis] * tensor.dtype.bytes());
    }
  };
  values.reserve(values.size() + tensor.size());
  if (tensor.size() > 0) append_axis(append_axis, 0, tensor.bytes());
}

}  // namespace kvx
