#include "backend/checks.h"

#include <algorithm>
#include <cstdlib>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"

namespace kvx {
namespace {

// Returns how many elements the other axes span together, of those with a stride no larger.
int64_t reach_of_finer_axes(const Tensor& tensor, int axis) {
  const int64_t step = std::abs(tensor.strides[axis]);
  int64_t reach = 0;
  for (int other = 0; other < tensor.ndim; ++other) {
    const int64_t other_step = std::abs(tensor.strides[other]);
    if (other != axis && other_step <= step) reach += (tensor.shape[other] - 1) * other_step;
  }
  return reach;
}

// Guesses why a tensor of tokens has the wrong shape.
const char* shape_hint(const Tensor& tensor, bool has_batch, bool is_head_major) {
  if (is_head_major) {
    return has_batch ? " If it is (batch, heads, tokens, dim), swap the middle two axes."
                     : " If it is (heads, tokens, dim), swap the first two axes.";
  }
  if (has_batch && tensor.ndim == 3) return " If it is packed, pass counts=.";
  if (!has_batch && tensor.ndim == 4) {
    return " A batch axis needs cache.batch(sequences), and no counts=.";
  }
  if (!has_batch && tensor.ndim == 2) return " One token still needs a token axis.";
  return "";
}

// Appends the elements that start at `at` and lie along `axis` and the axes after it.
void append_elements(const Tensor& tensor, int axis, const std::byte* at,
                     std::vector<int64_t>& values) {
  if (axis == tensor.ndim) {
    values.push_back(load_integer(at, tensor.dtype));
    return;
  }
  for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
    append_elements(tensor, axis + 1, at + i * tensor.strides[axis] * tensor.dtype.bytes(), values);
  }
}

}  // namespace

void Checks::resident(const char* name, const Tensor& tensor) const {
  if (!same_device(tensor.device, device)) {
    fail<DeviceError>(operation, ": ", name, " is on ", device_text(tensor.device),
                      " but must be on ", device_text(device), ". Move it there first.");
  }
  if (!tensor.data && tensor.size() > 0) {
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but no data.");
  }
}

void Checks::reachable(const char* name, const Tensor& tensor) const {
  const DLDevice expected = is_host(tensor.device) ? tensor.device : device;
  Checks{operation, expected}.resident(name, tensor);
}

void Checks::floats(const char* name, const Tensor& tensor) const {
  reachable(name, tensor);
  if (!plain_format(tensor.dtype)) {
    fail<TypeError>(operation, ": ", name, " is ", tensor.dtype.name(),
                    " but must be float32, float16 or bfloat16. Cast it first.");
  }
}

void Checks::numbers(const char* name, const Tensor& tensor) const {
  reachable(name, tensor);
  if (!plain_format(tensor.dtype) && tensor.dtype != kFloat64) {
    fail<TypeError>(operation, ": ", name, " is ", tensor.dtype.name(), " but must hold floats.");
  }
}

void Checks::integers(const char* name, const Tensor& tensor) const {
  reachable(name, tensor);
  // An empty tensor may have any type, as an empty Python list has none to go by.
  if (tensor.dtype != kInt32 && tensor.dtype != kInt64 && tensor.size() > 0) {
    fail<TypeError>(operation, ": ", name, " is ", tensor.dtype.name(),
                    " but must be int32 or int64. Cast it first.");
  }
}

void Checks::writable(const char* name, const Tensor& tensor) const {
  if (tensor.read_only) {
    fail(operation, ": ", name, " is read-only, as all MLX and JAX arrays are.",
         " Pass a writable numpy array or torch tensor.");
  }
  if (tensor.size() == 0) return;
  // No two elements share memory if each axis steps over all that the finer axes reach.
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] <= 1) continue;
    if (std::abs(tensor.strides[axis]) <= reach_of_finer_axes(tensor, axis)) {
      fail(operation, ": elements of ", name, " share memory (axis ", axis, " has stride ",
           tensor.strides[axis], "). Pass a tensor that is not broadcast.");
    }
  }
}

void Checks::same_shape(const char* name, const Tensor& tensor, const Tensor& wanted) const {
  if (!std::ranges::equal(std::span(tensor.shape).first(tensor.ndim),
                          std::span(wanted.shape).first(wanted.ndim))) {
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but must have shape ",
         shape_text(wanted), ".");
  }
}

void Checks::token_shape(const char* name, const Tensor& tensor, int layer,
                         std::optional<int64_t> batch, int64_t heads, int64_t dim,
                         bool is_query) const {
  const auto fits_heads = [&](int64_t count) {
    if (!is_query) return count == heads;
    return count > 0 && count % heads == 0 && count <= kMaxHeads;
  };
  const int token_axis = batch ? 1 : 0;
  const bool other_axes_fit = tensor.ndim == token_axis + 3 &&
                              tensor.shape[token_axis + 2] == dim &&
                              (!batch || tensor.shape[0] == *batch);
  if (other_axes_fit && fits_heads(tensor.shape[token_axis + 1])) {
    if (tensor.shape[token_axis] <= kMaxTokens) return;
    fail(operation, ": ", name, " has ", tensor.shape[token_axis], " tokens, but the limit is ",
         kMaxTokens, ".");
  }

  const std::string target = layer < 0 ? "k_pool" : text("layer ", layer);
  const std::string batch_text = batch ? text(*batch, ", ") : "";
  const std::string heads_text =
      is_query ? text("a multiple of ", heads, " up to ", kMaxHeads) : text(heads);
  const bool is_head_major = other_axes_fit && fits_heads(tensor.shape[token_axis]);
  fail(operation, ": ", name, " has shape ", shape_text(tensor), " but ", target, " takes (",
       batch_text, "tokens, ", heads_text, ", ", dim, ").",
       shape_hint(tensor, batch.has_value(), is_head_major));
}

void Checks::range(int64_t start, int64_t stop, int layer, int64_t held, const char* unit) const {
  if (start >= 0 && start <= stop && stop <= held) return;
  fail<std::out_of_range>(operation, ": start is ", start, " and stop is ", stop, ", but layer ",
                          layer, " holds ", held, " ", unit, ". Keep 0 <= start <= stop <= ", held,
                          ".");
}

void Checks::append_integers(const char* name, const Tensor& tensor,
                             std::vector<int64_t>& values) const {
  Checks{operation, kHost}.integers(name, tensor);
  if (tensor.size() > kMaxTokens) {
    fail(operation, ": ", name, " has ", tensor.size(), " entries, but the limit is ", kMaxTokens,
         ".");
  }
  values.reserve(values.size() + tensor.size());
  if (tensor.size() > 0) append_elements(tensor, 0, tensor.bytes(), values);
}

}  // namespace kvx
