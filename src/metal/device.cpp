#include "base/host_tensor.h"
#include "metal/backend.h"
#include "metal/manager.h"
#include "metal/memory.h"
#include "metal/ops.h"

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
    // In a call that does not wait, the GPU may still be computing the tensor.
    if (current_no_wait() && !is_host(tensor.device)) {
      copy_on_gpu(copy, tensor);
    } else {
      copy_host(readable_on_host(copy), readable_on_host(tensor));
    }
    return copy;
  }
  std::optional<Tensor> host_view(const Tensor& tensor) override {
    return metal::host_view(tensor);
  }
  Tensor download(const Tensor& tensor) override { return metal::download(tensor); }
  std::shared_ptr<const CommandHost> borrow_commands(void* command_buffer, void* encoder) override {
    queue_of_open(command_buffer);
    const auto lend = [commands = retain(command_buffer),
                       held = retain(encoder)](const auto& encode) {
      encode({.command_buffer = commands.get(), .encoder = held.get()});
    };
    return std::make_shared<CommandHost>(CommandHost{.lend = lend});
  }
  Operations* operations() override { return &operations_; }

 private:
  MetalOperations operations_;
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
