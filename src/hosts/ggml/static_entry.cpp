// The way in for an app that links ggml statically. The linker finds ggml's functions.
#include "hosts/ggml/hooks.h"
#include "kvx/ggml_plugin.h"

namespace kvx::ggml {

extern "C" {
Device* ggml_backend_dev_by_type(int type);
#define KVX_DECLARE(Result, name, parameters) Result ggml_##name parameters;
KVX_GGML_FUNCTIONS(KVX_DECLARE)
#define KVX_DECLARE_WEAK(Result, name, parameters) [[gnu::weak]] Result ggml_##name parameters;
KVX_GGML_OPTIONAL_FUNCTIONS(KVX_DECLARE_WEAK)
}

}  // namespace kvx::ggml

bool kvx_ggml_install() {
  using namespace kvx::ggml;
  Api api;
#define KVX_ASSIGN(Result, name, parameters) api.name = ggml_##name;
  KVX_GGML_FUNCTIONS(KVX_ASSIGN)
  KVX_GGML_OPTIONAL_FUNCTIONS(KVX_ASSIGN)
  return hook_and_check(api, ggml_backend_dev_by_type(kCpuDeviceType));
}
