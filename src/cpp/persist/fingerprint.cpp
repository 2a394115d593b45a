#include "persist/fingerprint.h"

#include <algorithm>
#include <vector>

#include "backend/limits.h"
#include "base/checksum.h"
#include "base/host_tensor.h"
#include "base/threads.h"
#include "cpu/kernels.h"
#include "formats/table.h"

namespace kvx::persist {
namespace {

constexpr int64_t kPartValues = 1 << 18;

uint64_t widened_checksum(const cpu::Kernels& kernels, std::byte* data, DType dtype,
                          int64_t count) {
  Checksum checksum;
  float values[kMaxDim];
  const int32_t block = 0;
  for (int64_t done = 0; done < count; done += kMaxDim) {
    const int dim = static_cast<int>(std::min(kMaxDim, count - done));
    const StoredRows row{*plain_format(dtype), false, 1, dim, 1, data + done * dtype.bytes()};
    kernels.gather(row, {.data = values, .dim_stride = sizeof(float)}, {&block, 1, 1, 0, 0});
    checksum.add(values, dim * sizeof(float));
  }
  return checksum.value();
}

}  // namespace

uint64_t fingerprint(const Tensor& given) {
  const Tensor compact = row_major_like(given);
  bool is_row_major = true;
  for (int axis = 0; axis < given.ndim; ++axis) {
    is_row_major &= given.shape[axis] == 1 || given.strides[axis] == compact.strides[axis];
  }
  const Tensor tensor = is_row_major ? given : clone_host(given);
  const cpu::Kernels& kernels = cpu::chosen_kernels();
  const DType dtype = tensor.dtype;
  std::vector<uint64_t> parts(ceil_div(tensor.size(), kPartValues));
  parallel_for(std::ssize(parts), threads_for(std::ssize(parts)), [&](int64_t part, int) {
    std::byte* const data = tensor.bytes() + part * kPartValues * dtype.bytes();
    const int64_t count = std::min(kPartValues, tensor.size() - part * kPartValues);
    parts[part] = dtype == kFloat16 || dtype == kBFloat16
                      ? widened_checksum(kernels, data, dtype, count)
                      : Checksum().add(data, count * dtype.bytes()).value();
  });
  return Checksum().add(parts.data(), parts.size() * sizeof(uint64_t)).value();
}

}  // namespace kvx::persist
