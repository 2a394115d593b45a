#include "cuda/driver.h"

#include <dlfcn.h>

#include "base/message.h"

namespace kvx::cuda {
namespace {

const char* error_text(const Driver& api, CUresult result) {
  const char* words = nullptr;
  if (api.cuGetErrorString(result, &words) != CUDA_SUCCESS) return "an unknown error";
  return words;
}

template <class Function>
bool find_function(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

// Fills in the functions and counts the GPUs. Returns why there are none, or an empty string.
std::string load_driver(Driver& api) {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return "this machine has no NVIDIA driver.";
  bool has_all_functions = true;
  // Going through two macros lets cuda.h rename a function before its name becomes a string.
#define KVX_TEXT(name) #name
#define KVX_FIND(name) has_all_functions &= find_function(library, KVX_TEXT(name), api.name);
  KVX_DRIVER_FUNCTIONS(KVX_FIND)
#undef KVX_FIND
#undef KVX_TEXT
  find_function(library, "cuCtxRecordEvent", api.cuCtxRecordEvent);
  int& version = api.version;
  if (api.cuDriverGetVersion) api.cuDriverGetVersion(&version);
  if (!has_all_functions || version / 1000 < CUDA_VERSION / 1000) {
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
  // The driver is never destroyed, as tensors may outlive the static destructors.
  static const Driver* const instance = [] {
    auto* made = new Driver;
    made->why_no_gpus = load_driver(*made);
    return made;
  }();
  return *instance;
}

bool is_forked_child() { return driver().fork_detector.is_in_child(); }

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
