// The ways in for the shared plug-in: as a back end that ggml loads, preloaded, or by a call. It
// links no ggml, and looks the functions up in the one that the program has.
#include <dlfcn.h>

#include <cstdlib>
#include <optional>

#include "hosts/ggml/hooks.h"
#include "hosts/ggml/report.h"
#include "kvx/ggml_plugin.h"

namespace kvx::ggml {
namespace {

// `library` is a handle from dlopen, or RTLD_DEFAULT.
template <class Function>
bool find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

std::optional<Api> find_api(void* library) {
  Api api;
  bool has_all = true;
#define KVX_REQUIRE(Result, name, parameters) has_all &= find(library, "ggml_" #name, api.name);
  KVX_GGML_FUNCTIONS(KVX_REQUIRE)
#define KVX_FIND(Result, name, parameters) find(library, "ggml_" #name, api.name);
  KVX_GGML_OPTIONAL_FUNCTIONS(KVX_FIND)
  if (has_all) return api;

  static bool has_said_so = false;
  if (has_said_so) return std::nullopt;
  has_said_so = true;
  report_refusal(api.version ? api.version() : nullptr,
                 "it lacks functions that kvx needs. It is too old, or is linked statically");
  return std::nullopt;
}

// A ggml that was loaded privately, as Python does it, is only found through its own library.
void* library_around(void* address) {
  Dl_info found;
  if (!dladdr(address, &found)) return RTLD_DEFAULT;
  void* const library = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return library && dlsym(library, "ggml_backend_dev_by_type") ? library : RTLD_DEFAULT;
}

// ggml wants a registration from every library that it loads. This one has no device.
constinit Registration own_registration{
    .name = [](Registration*) { return "KVX"; },
    .device_count = [](Registration*) { return size_t{0}; },
    .device = [](Registration*, size_t) -> Device* { return nullptr; },
    .find_function = [](Registration*, const char*) -> void* { return nullptr; }};

bool install_in(void* library) {
  const std::optional<Api> api = find_api(library);
  if (!api) return false;
  Device* (*device_by_type)(int) = nullptr;
  find(library, "ggml_backend_dev_by_type", device_by_type);
  Device* const cpu = device_by_type ? device_by_type(kCpuDeviceType) : nullptr;
  if (!hook_and_check(*api, cpu)) return false;
  own_registration.api_version = api->backend_dev_backend_reg(cpu)->api_version;
  return true;
}

// GGML_BACKEND_PATH names only one library, so `kvx run` passes the user's own on in this variable.
void load_displaced_backend(void* library) {
  static bool has_started = false;
  const char* const path = std::getenv("KVX_GGML_NEXT_BACKEND");
  void* (*load)(const char*) = nullptr;
  if (has_started || !path || !find(library, "ggml_backend_load", load)) return;
  has_started = true;
  load(path);
}

// Many programs that link the CPU back end never look at GGML_BACKEND_PATH. This serves them when
// the plug-in is preloaded. It avoids ggml's list of devices, which would start the GPUs too early.
[[gnu::constructor]] void hook_linked_backend() {
  Registration* (*cpu_registration)() = nullptr;
  if (!find(RTLD_DEFAULT, "ggml_backend_cpu_reg", cpu_registration)) return;
  if (const std::optional<Api> api = find_api(RTLD_DEFAULT)) {
    hook(*api, api->backend_reg_dev_get(cpu_registration(), 0));
  }
}

}  // namespace
}  // namespace kvx::ggml

extern "C" {

// ggml calls this first, and drops a library whose score is 0.
KVX_API int ggml_backend_score() {
  void* const library = kvx::ggml::library_around(__builtin_return_address(0));
  kvx::ggml::load_displaced_backend(library);
  return kvx::ggml::install_in(library);
}

KVX_API kvx::ggml::Registration* ggml_backend_init() { return &kvx::ggml::own_registration; }

bool kvx_ggml_install() { return kvx::ggml::install_in(RTLD_DEFAULT); }
}
