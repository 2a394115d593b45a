#include "backend/devices.h"

#include <algorithm>
#include <charconv>

#include "base/message.h"

namespace kvx {
namespace {

const Backend* backend_of(DLDevice device) {
  const std::span<const Backend> all = backends();
  const auto found = std::ranges::find(all, device.device_type, &Backend::type);
  return found == all.end() ? nullptr : &*found;
}

const Backend* backend_named(std::string_view name) {
  for (const Backend& backend : backends()) {
    if (name == backend.name || (!name.empty() && name == backend.alias)) return &backend;
  }
  return nullptr;
}

std::string why_unavailable(DLDevice device) {
  const Backend* const backend = backend_of(device);
  if (!backend) return "kvx has no back end for it.";
  return backend->why_unusable(canonical(device).device_id);
}

// Reads a name such as "cuda" or "cuda:1", without asking whether that device exists.
std::optional<DLDevice> read_device_name(std::string_view name) {
  const size_t colon = name.find(':');
  const Backend* const backend = backend_named(name.substr(0, colon));
  if (!backend) return std::nullopt;
  DLDevice device{backend->type, 0};
  if (colon == name.npos) return device;
  const char* const end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + colon + 1, end, device.device_id);
  if (stop != end || error != std::errc{}) return std::nullopt;
  if (is_host(device) && device.device_id != 0) return std::nullopt;
  return device;
}

std::string advise_devices() {
  std::string names;
  for (const std::string& name : devices()) {
    names += text(names.empty() ? "" : " or ", "'", name, "'");
  }
  return " Use " + names + ".";
}

}  // namespace

std::vector<std::string> devices() {
  std::vector<std::string> names;
  for (const Backend& backend : backends()) {
    for (int index = 0; index < backend.count_devices(); ++index) {
      if (is_available({backend.type, index})) names.push_back(device_text({backend.type, index}));
    }
  }
  return names;
}

DLDevice parse_device(std::string_view name) {
  const std::optional<DLDevice> device = read_device_name(lowercase_trimmed(name));
  if (!device) fail("device '", name, "' is unknown.", advise_devices());
  const std::string reason = backend_of(*device)->why_unusable(device->device_id);
  if (reason.empty()) return *device;
  fail<DeviceError>("device '", name, "' is not available: ", reason, advise_devices());
}

std::string device_text(DLDevice device) {
  const Backend* const backend = backend_of(device);
  if (!backend) return text("DLPack device type ", static_cast<int>(device.device_type));
  if (backend->is_numbered) return text(backend->name, ":", device.device_id);
  return std::string(backend->name);
}

DLDevice canonical(DLDevice device) {
  const Backend* const backend = backend_of(device);
  if (!backend || !backend->is_numbered) device.device_id = 0;
  return device;
}

bool has_backend(DLDevice device) { return backend_of(device) != nullptr; }

bool is_available(DLDevice device) { return why_unavailable(device).empty(); }

void check_available(DLDevice device) {
  const std::string reason = why_unavailable(device);
  if (!reason.empty()) fail<DeviceError>(device_text(device), " is not available: ", reason);
}

Device* find_device(DLDevice device) {
  if (is_host(device)) return &host_device();
  if (!is_available(device)) return nullptr;
  return &backend_of(device)->open_device(canonical(device).device_id);
}

Device& get_device(DLDevice device) {
  if (Device* const found = find_device(device)) return *found;
  fail<DeviceError>(device_text(device), " is not available: ", why_unavailable(device));
}

Streams* find_streams(DLDevice device) {
  Device* const found = find_device(device);
  return found ? found->streams() : nullptr;
}

Streams& get_streams(DLDevice device) {
  if (Streams* const streams = get_device(device).streams()) return *streams;
  fail<DeviceError>(device_text(device), " has no streams. Name a CUDA device.");
}

Tensor allocate_like(const Tensor& like) { return get_device(like.device).allocate(like); }

std::optional<Tensor> host_view(const Tensor& tensor) {
  Device* const device = find_device(tensor.device);
  return device ? device->host_view(tensor) : std::nullopt;
}

Tensor to_host(const Tensor& tensor) {
  if (std::optional<Tensor> view = host_view(tensor)) return std::move(*view);
  return get_device(tensor.device).download(tensor);
}

bool is_shared_gpu(DLDevice device) {
  if (is_host(device)) return false;
  const Device* const found = find_device(device);
  return found && found->shares_host_memory();
}

Tensor to_host_if_shared(Tensor tensor) {
  if (!is_shared_gpu(tensor.device)) return tensor;
  if (current_no_wait()) {
    fail("the host reads indices at once, before the command buffer that kvx was given has run.",
         " Pass them as tensors on the host.");
  }
  return to_host(tensor);
}

bool are_on_shared_gpu(std::span<const Tensor> tensors) {
  return !tensors.empty() && std::ranges::all_of(tensors, is_shared_gpu, &Tensor::device);
}

Tensor copy_to(const Tensor& tensor, DLDevice device) {
  Device& target = get_device(device);
  if (same_device(tensor.device, device)) return target.copy_here(tensor);
  if (const std::optional<Tensor> view = host_view(tensor)) return target.copy_here(*view);
  Tensor downloaded = get_device(tensor.device).download(tensor);
  if (is_host(device) && !downloaded.read_only) return downloaded;
  return target.copy_here(downloaded);
}

Tensor to_device(const Tensor& tensor, DLDevice device) {
  if (same_device(tensor.device, device)) return tensor;
  return is_host(device) ? to_host(tensor) : copy_to(tensor, device);
}

}  // namespace kvx
