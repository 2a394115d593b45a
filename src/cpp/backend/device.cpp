#include "backend/device.h"

#include <cstring>

#include "base/host_tensor.h"

namespace kvx {

void Device::fill(const Tensor& row_major, uint8_t byte) {
  if (row_major.size() == 0) return;
  std::memset(host_view(row_major).value().bytes(), byte, row_major_bytes(row_major));
}

void Device::read_bytes(void* to_host, const void* from_device, int64_t bytes) {
  if (bytes > 0) std::memcpy(to_host, from_device, bytes);
}

void Device::write_bytes(void* to_device, const void* from_host, int64_t bytes) {
  if (bytes > 0) std::memcpy(to_device, from_host, bytes);
}

}  // namespace kvx
