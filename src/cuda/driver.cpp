#include "cuda/driver.h"

#include <dlfcn.h>

#include "base/fork_safe_mutex.h"
#include "base/message.h"

namespace kvx::cuda {
namespace {

const char* error_text(const Driver& api, CUresult result) {
  const char* words = nullptr;
  return api.cuGetErrorString(result, &words) == CUDA_SUCCESS ? words : "an unknown error";
}

// Returns why it failed.
std::string connect(Driver& api) {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return "this machine has no NVIDIA driver.";
  bool is_whole = true;
#define KVX_TEXT(name) #name
#define KVX_FIND(name) \
  is_whole &= !!(api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, KVX_TEXT(name))));
  KVX_DRIVER_FUNCTIONS(KVX_FIND)
#undef KVX_FIND
#undef KVX_TEXT
  int version = 0;
  if (api.cuDriverGetVersion) api.cuDriverGetVersion(&version);
  if (!is_whole || version / 1000 < CUDA_VERSION / 1000) {
    return text("the NVIDIA driver is for CUDA ", version / 1000, ", and kvx was built with CUDA ",
                CUDA_VERSION / 1000, ". Update the driver, or build with an older nvcc.");
  }
  CUresult result = api.cuInit(0);
  if (result == CUDA_SUCCESS) result = api.cuDeviceGetCount(&api.gpus);
  if (result != CUDA_SUCCESS) return text("the NVIDIA driver says: ", error_text(api, result), ".");
  return api.gpus ? "" : "the NVIDIA driver finds no GPU.";
}

}  // namespace

const Driver& driver() {
  // Never destroyed: tensors may outlive static destructors.
  static const Driver* const instance = [] {
    auto* made = new Driver;
    made->forks = forks_so_far();
    made->absence = connect(*made);
    return made;
  }();
  return *instance;
}

bool is_forked_child() { return driver().forks != forks_so_far(); }

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail<CacheFullError>("CUDA could not ", action, ": out of memory. Free a sequence or other",
                         " memory on the GPU, or set memory_limit so that layers can spill.");
  }
  fail<DeviceError>("CUDA could not ", action, ": ", error_text(driver(), result), " (error ",
                    static_cast<int>(result), ").");
}

}  // namespace kvx::cuda
