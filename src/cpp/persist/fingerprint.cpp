#include "persist/fingerprint.h"

#include <algorithm>
#include <vector>

#include "backend/device.h"
#include "base/arithmetic.h"
#include "base/checksum.h"
#include "base/host_tensor.h"
#include "base/threads.h"

namespace kvx::persist {
namespace {

// Stored model ids depend on this size, as the result is a checksum of the parts' checksums.
constexpr int64_t kPartValues = 1 << 18;

uint64_t checksum_as_float32(const std::byte* data, DType dtype, int64_t count) {
  constexpr int64_t kBatchValues = 4096;
  float values[kBatchValues];
  Checksum checksum;
  for (int64_t done = 0; done < count; done += kBatchValues) {
    const int64_t batch = std::min(kBatchValues, count - done);
    host_device().widen(values, data + done * dtype.bytes(), dtype, batch);
    checksum.add(values, batch * sizeof(float));
  }
  return checksum.value();
}

}  // namespace

uint64_t fingerprint(const Tensor& given) {
  const Tensor tensor = is_row_major(given) ? given : clone_host(given);
  const DType dtype = tensor.dtype;
  std::vector<uint64_t> parts(ceil_div(tensor.size(), kPartValues));
  fallible_for(std::ssize(parts), threads_for(std::ssize(parts)), [&](int64_t part) {
    const std::byte* const data = tensor.bytes() + part * kPartValues * dtype.bytes();
    const int64_t count = std::min(kPartValues, tensor.size() - part * kPartValues);
    if (dtype == kFloat16 || dtype == kBFloat16) {
      parts[part] = checksum_as_float32(data, dtype, count);
    } else {
      parts[part] = Checksum().add(data, count * dtype.bytes()).value();
    }
  });
  return Checksum().add(parts.data(), parts.size() * sizeof(uint64_t)).value();
}

}  // namespace kvx::persist
