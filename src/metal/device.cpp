#include "base/host_tensor.h"
#include "metal/backend.h"
#include "metal/manager.h"
#include "metal/memory.h"

namespace kvx::metal {
namespace {

class MetalDevice final : public Device {
 public:
  MetalDevice() : Device(kDevice) {}

  std::string hardware_name() const override { return find_gpu()->name; }
  std::unique_ptr<KVCacheManager> make_manager() override {
    return std::make_unique<MetalKVCacheManager>();
  }

  bool shares_host_memory() const override { return true; }
  Tensor allocate(const Tensor& like) override { return metal::allocate(like); }
  Tensor copy_here(const Tensor& tensor) override {
    const Tensor copy = allocate(tensor);
    copy_host(readable_on_host(copy), readable_on_host(tensor));
    return copy;
  }
  std::optional<Tensor> host_view(const Tensor& tensor) override {
    return metal::host_view(tensor);
  }
  Tensor download(const Tensor& tensor) override { return metal::download(tensor); }
};

}  // namespace

int count_devices() { return find_gpu() ? 1 : 0; }

std::string why_unusable(int index) {
  if (index != 0) return "kvx uses only Metal's default GPU.";
  return find_gpu() ? "" : "it needs Apple silicon.";
}

Device& open_device(int) {
  // The device is never destroyed, as tensors may outlive static destructors.
  static MetalDevice* const device = new MetalDevice;
  return *device;
}

}  // namespace kvx::metal
