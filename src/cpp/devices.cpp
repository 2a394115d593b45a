// The one list of back ends.
#include "backend/device.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "metal/backend.h"

namespace kvx {

std::span<const Backend> backends() {
  static constexpr Backend kBackends[] = {
      {kDLCPU, "cpu", "", false, cpu::count_devices, cpu::why_unusable, cpu::open_device},
      {kDLMetal, "metal", "mps", false, metal::count_devices, metal::why_unusable,
       metal::open_device},
      {kDLCUDA, "cuda", "", true, cuda::count_devices, cuda::why_unusable, cuda::open_device},
  };
  return kBackends;
}

HostDevice& host_device() { return static_cast<HostDevice&>(cpu::open_device(0)); }

}  // namespace kvx
