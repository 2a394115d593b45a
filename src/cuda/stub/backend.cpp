// Takes the place of the CUDA back end in a build without it.
#include "cuda/backend.h"

#include "base/message.h"

namespace kvx::cuda {

int count_devices() { return 0; }

std::string why_unusable(int) {
  return "this kvx was built without CUDA. Install it again with nvcc on the PATH.";
}

Device& open_device(int index) { fail<DeviceError>(why_unusable(index)); }

}  // namespace kvx::cuda
