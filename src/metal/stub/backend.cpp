// Takes the place of the Metal back end in a build without it.
#include "metal/backend.h"

#include "base/message.h"

namespace kvx::metal {

int count_devices() { return 0; }

std::string why_unusable(int) {
  return "it needs Apple silicon, and a kvx that was built with Metal.";
}

Device& open_device(int index) { fail<DeviceError>(why_unusable(index)); }

}  // namespace kvx::metal
