// The list of back ends.
#include "backend/devices.h"

#include <charconv>
#include <mutex>
#include <set>

#include "backend/device.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cache/self_check.h"
#include "cpu/kernels.h"
#include "cpu/manager.h"
#ifdef KVX_CUDA
#include "cuda/device.h"
#endif
#ifdef KVX_METAL
#include "metal/manager.h"
#endif

namespace kvx {
namespace {

constexpr DLDevice kCpu{kDLCPU, 0};

// A GPU is compared with the CPU once, by caches that come back here.
void check_once(DLDevice device) {
  static std::recursive_mutex mutex;
  static std::set<std::string> started;
  const std::string name = device_text(device);
  const std::lock_guard lock(mutex);
  if (!started.insert(name).second) return;
  try {
    core::check_against_cpu(name);
  } catch (...) {
    started.erase(name);
    throw;
  }
}

// Why this build cannot use that device here, or nothing.
std::string why_absent(DLDevice device) {
  if (device.device_type == kDLCPU) return {};
  if (device.device_type == kDLCUDA) {
#ifdef KVX_CUDA
    return cuda::why_unusable(device.device_id);
#else
    return "this kvx was built without CUDA. Install it again with nvcc on the PATH.";
#endif
  }
  if (device.device_type != kDLMetal) return "kvx has no back end for it.";
#ifdef KVX_METAL
  if (metal::find_gpu()) return {};
#endif
  return "it needs Apple silicon, and a kvx that was built with Metal.";
}

std::string choices() {
  std::string names;
  for (const std::string& name : devices())
    names += text(names.empty() ? "" : " or ", "'", name, "'");
  return " Use " + names + ".";
}

}  // namespace

bool is_available(DLDevice device) { return why_absent(device).empty(); }

void check_available(DLDevice device) {
  if (const std::string reason = why_absent(device); !reason.empty()) {
    fail<DeviceError>(device_text(device), " is not available: ", reason);
  }
}

std::vector<std::string> devices() {
  std::vector<std::string> names{"cpu"};
  if (is_available({kDLMetal, 0})) names.emplace_back("metal");
#ifdef KVX_CUDA
  for (int index = 0; index < cuda::gpu_count(); ++index) {
    if (is_available({kDLCUDA, index})) names.push_back(device_text({kDLCUDA, index}));
  }
#endif
  return names;
}

DLDevice parse_device(std::string_view given) {
  const std::string name = lowercase_trimmed(given);
  const size_t colon = std::min(name.find(':'), name.size());
  const std::string kind = name.substr(0, colon);
  DLDevice device{kind == "cuda"                     ? kDLCUDA
                  : kind == "metal" || kind == "mps" ? kDLMetal
                                                     : kDLCPU,
                  0};
  bool is_known = kind == "cpu" || device.device_type != kDLCPU;
  if (colon < name.size()) {
    const char* const end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + colon + 1, end, device.device_id);
    is_known &= stop == end && error == std::errc{} && (device.device_id == 0 || kind != "cpu");
  }
  if (!is_known) fail("device '", given, "' is unknown.", choices());
  const bool is_other_metal = device.device_type == kDLMetal && device.device_id != 0;
  const std::string reason =
      is_other_metal ? "kvx uses only Metal's default GPU." : why_absent(device);
  if (reason.empty()) return device;
  fail<DeviceError>("device '", given, "' is not available: ", reason, choices());
}

StreamedDevice& streamed(DLDevice device) {
  check_available(device);
#ifdef KVX_CUDA
  if (is_streamed(device)) return cuda::device(device.device_id);
#endif
  fail<DeviceError>(device_text(device), " has no streams. Name a CUDA device.");
}

std::string hardware_name(DLDevice device) {
  if (is_streamed(device)) return streamed(device).name();
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) return metal::find_gpu()->name;
#endif
  return text("CPU with ", cpu::chosen_kernels().name, " kernels");
}

std::unique_ptr<KVCacheManager> make_manager(DLDevice device) {
  if (device.device_type != kDLCPU) check_once(device);
  if (is_streamed(device)) return streamed(device).make_manager();
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) return std::make_unique<metal::MetalKVCacheManager>();
#endif
  return std::make_unique<cpu::CpuKVCacheManager>();
}

std::optional<Tensor> host_view(const Tensor& tensor) {
  if (tensor.device.device_type == kDLCPU) return tensor;
#ifdef KVX_METAL
  if (tensor.device.device_type == kDLMetal && metal::find_gpu()) return metal::host_view(tensor);
#endif
  return std::nullopt;
}

Tensor to_host(const Tensor& tensor) {
  if (std::optional<Tensor> view = host_view(tensor)) return std::move(*view);
  check_available(tensor.device);
#ifdef KVX_METAL
  if (tensor.device.device_type == kDLMetal) return metal::download(tensor);
#endif
  return streamed(tensor.device).copy_to_host(tensor);
}

Tensor copy_to(const Tensor& tensor, DLDevice device) {
  if (is_streamed(device)) {
    return streamed(device).copy_here(same_device(tensor.device, device) ? tensor
                                                                         : to_host(tensor));
  }
#ifdef KVX_METAL
  if (device.device_type == kDLMetal) {
    Tensor copy = metal::allocate(tensor);
    copy_host(to_host(copy), to_host(tensor));
    return copy;
  }
#endif
  return is_streamed(tensor.device) ? to_host(tensor) : clone_host(to_host(tensor));
}

Tensor to_device(const Tensor& tensor, DLDevice device) {
  if (same_device(tensor.device, device)) return tensor;
  return same_device(device, kCpu) ? to_host(tensor) : copy_to(tensor, device);
}

}  // namespace kvx
