// The list of back ends.
#include "core/devices.h"

#include <mutex>

#include "core/host_tensor.h"
#include "core/message.h"
#include "core/self_check.h"
#include "cpu/kernels.h"
#include "cpu/manager.h"
#ifdef KVX_METAL
#include "metal/manager.h"
#endif

namespace kvx {
namespace {

constexpr DLDevice kCpu{kDLCPU, 0};

// A GPU is compared with the CPU once, by caches that come back here.
[[maybe_unused]] void check_once(const char* device) {
  static std::recursive_mutex mutex;
  static bool started = false;
  const std::lock_guard lock(mutex);
  if (std::exchange(started, true)) return;
  try {
    core::check_against_cpu(device);
  } catch (...) {
    started = false;
    throw;
  }
}

}  // namespace

bool is_available(DLDevice device) {
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) return metal::find_gpu() != nullptr;
#endif
  return device.device_type == kDLCPU;
}

std::vector<std::string> devices() {
  std::vector<std::string> names{"cpu"};
  if (is_available({kDLMetal, 0})) names.emplace_back("metal");
  return names;
}

DLDevice parse_device(std::string_view device) {
  const std::string name = lowercase_trimmed(device);
  const std::string kind = name.substr(0, name.find(':'));
  const bool first = name == kind || name == kind + ":0", metal = kind == "metal" || kind == "mps";
  if (first && kind == "cpu") return kCpu;
  if (first && metal && is_available({kDLMetal, 0})) return {kDLMetal, 0};
  const char* const advice = devices().size() > 1 ? " Use 'cpu' or 'metal'." : " Use 'cpu'.";
  if (!metal && kind != "cuda") fail("device '", device, "' is unknown.", advice);
  fail<DeviceError>("device '", device, "' is not available: ",
                    !metal  ? "kvx has no back end for it."
                    : first ? "it needs Apple silicon, and a kvx that was built with Metal."
                            : "kvx uses only Metal's default GPU.",
                    advice);
}

std::string hardware_name([[maybe_unused]] DLDevice device) {
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) return metal::find_gpu()->name;
#endif
  return text("CPU with ", cpu::chosen_kernels().name, " kernels");
}

std::unique_ptr<KVCacheManager> make_manager([[maybe_unused]] DLDevice device) {
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) {
    check_once("metal");
    return std::make_unique<metal::MetalKVCacheManager>();
  }
#endif
  return std::make_unique<cpu::CpuKVCacheManager>();
}

std::optional<Tensor> host_view(const Tensor& tensor) {
  if (tensor.device.device_type == kDLCPU) return tensor;
#ifdef KVX_METAL
  if (is_available(tensor.device)) return metal::host_view(tensor);
#endif
  return std::nullopt;
}

Tensor to_host(const Tensor& tensor) {
  if (std::optional<Tensor> view = host_view(tensor)) return std::move(*view);
#ifdef KVX_METAL
  if (is_available(tensor.device)) return metal::download(tensor);
#endif
  fail<DeviceError>("a tensor is on ", device_text(tensor.device),
                    ", and kvx has no back end for that. Move it to the CPU first.");
}

Tensor copy_to(const Tensor& tensor, [[maybe_unused]] DLDevice device) {
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) {
    Tensor copy = metal::allocate(tensor);
    copy_host(to_host(copy), to_host(tensor));
    return copy;
  }
#endif
  return clone_host(to_host(tensor));
}

Tensor to_device(const Tensor& tensor, DLDevice device) {
  if (tensor.device.device_type == device.device_type) return tensor;
  return device.device_type == kDLCPU ? to_host(tensor) : copy_to(tensor, device);
}

}  // namespace kvx
