// The list of back ends.
#include "core/manager.h"
#include "core/message.h"
#include "cpu/manager.h"

namespace kvx {

std::vector<std::string> devices() { return {"cpu"}; }

std::unique_ptr<KVCacheManager> make_manager(std::string_view device) {
  const std::string name = lowercase_trimmed(device);
  if (name == "cpu" || name == "cpu:0") return std::make_unique<cpu::CpuKVCacheManager>();
  const std::string kind = name.substr(0, name.find(':'));
  if (kind == "cuda" || kind == "metal" || kind == "mps") {
    fail<DeviceError>("device '", device,
                      "' is not available: kvx has no back end for it. Use 'cpu'.");
  }
  fail("device '", device, "' is unknown. Use 'cpu'.");
}

}  // namespace kvx
