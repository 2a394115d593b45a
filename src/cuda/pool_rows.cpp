#include "cuda/pool_rows.h"

#include <span>
#include <vector>

#include "base/message.h"
#include "cuda/driver.h"

namespace kvx::cuda {
namespace {

constexpr size_t kMostAxesInRow = 3;
constexpr int64_t kWidestUnit = 16;

// An axis within the rows of two tensors, with its stride in bytes in each.
struct PairAxis {
  int64_t size;
  std::array<int64_t, 2> strides;
};

// Returns the axes within a row, innermost first, and merged where both tensors allow it. The first
// is always a run of contiguous bytes.
std::vector<PairAxis> merged_axes(NumberedRows first, NumberedRows second) {
  const Tensor& a = first.tensor;
  const Tensor& b = second.tensor;
  const int64_t element_bytes = a.dtype.bytes();
  std::vector<PairAxis> axes{{.size = element_bytes, .strides = {1, 1}}};
  for (int from_end = 1; from_end <= a.ndim - first.row_axes; ++from_end) {
    const PairAxis axis{.size = a.shape[a.ndim - from_end],
                        .strides = {a.strides[a.ndim - from_end] * element_bytes,
                                    b.strides[b.ndim - from_end] * element_bytes}};
    PairAxis& inner = axes.back();
    const bool continues_inner = axis.strides[0] == inner.size * inner.strides[0] &&
                                 axis.strides[1] == inner.size * inner.strides[1];
    if (axis.size == 1 || continues_inner) {
      inner.size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Fills in where each row starts.
RowsArgument locate_rows(NumberedRows rows) {
  const Tensor& tensor = rows.tensor;
  const bool has_inner_axis = rows.row_axes == 2 && tensor.shape[1] > 1;
  return {.data = reinterpret_cast<uint8_t*>(tensor.bytes()),
          .inner = has_inner_axis ? tensor.shape[1] : 1,
          .outer_stride = tensor.strides[0] * tensor.dtype.bytes(),
          .inner_stride = has_inner_axis ? tensor.strides[1] * tensor.dtype.bytes() : 0};
}

// Returns the largest power of two that divides the run of bytes, and every address and stride.
int64_t widest_unit(const std::array<RowsArgument, 2>& pair, std::span<const PairAxis> axes) {
  int64_t bits = kWidestUnit | axes[0].size;
  for (const RowsArgument& rows : pair) {
    bits |= address_of(rows.data) | rows.outer_stride | rows.inner_stride;
  }
  for (const PairAxis& axis : axes.subspan(1)) bits |= axis.strides[0] | axis.strides[1];
  const int64_t lowest_bit = bits & -bits;
  return lowest_bit;
}

}  // namespace

std::array<RowsArgument, 2> describe_row_pair(NumberedRows first, NumberedRows second) {
  std::array<RowsArgument, 2> pair{locate_rows(first), locate_rows(second)};
  std::vector<PairAxis> axes = merged_axes(first, second);
  const int64_t unit = widest_unit(pair, axes);
  axes[0] = {.size = axes[0].size / unit, .strides = {unit, unit}};
  if (axes[0].size == 1) axes.erase(axes.begin());
  if (axes.size() > kMostAxesInRow) {
    fail("the rows of a pool of shape ", shape_text(first.tensor), " are scattered along ",
         axes.size(), " axes, but kvx takes ", kMostAxesInRow,
         " on a GPU. Make the pool contiguous.");
  }

  // The kernels take a fixed number of axes, with the innermost last.
  axes.resize(kMostAxesInRow, {.size = 1, .strides = {}});
  for (int side = 0; side < 2; ++side) {
    pair[side].unit = static_cast<int32_t>(unit);
    for (size_t i = 0; i < kMostAxesInRow; ++i) {
      const PairAxis& axis = axes[kMostAxesInRow - 1 - i];
      pair[side].sizes[i] = axis.size;
      pair[side].strides[i] = axis.strides[side];
    }
  }
  return pair;
}

}  // namespace kvx::cuda
