#include "cuda/gpu.h"

#include <cstdlib>
#include <vector>

#include "base/message.h"
#include "cuda/backend.h"
#include "cuda/plane.h"

// What nvcc made of kernels/module.cu.
extern "C" const unsigned char kvx_cuda_module[];
asm(".pushsection .rodata\n"
    ".balign 64\n"
    ".hidden kvx_cuda_module\n"
    ".globl kvx_cuda_module\n"
    "kvx_cuda_module:\n"
    ".incbin \"" KVX_CUDA_MODULE
    "\"\n"
    ".popsection");

namespace kvx::cuda {
namespace {

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "describe the GPU");
  return value;
}

CUdevice device_at(int index) {
  CUdevice device;
  check(driver().cuDeviceGet(&device, index), "find the GPU");
  return device;
}

// Every call on a GPU looks its device up, so the driver is asked for these only once.
const std::vector<int>& major_capabilities() {
  static const std::vector<int>* const all = [] {
    std::vector<int> majors;
    for (int index = 0; index < driver().gpus; ++index) {
      majors.push_back(attribute(device_at(index), CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
    }
    return new std::vector<int>(std::move(majors));
  }();
  return *all;
}

Kernels load_kernels(int shared_bytes) {
  CUmodule module;
  check(driver().cuModuleLoadData(&module, kvx_cuda_module), "load kvx's kernels");
  const auto find = [&](const char* name) {
    CUfunction kernel;
    check(driver().cuModuleGetFunction(&kernel, module, name), "find a kernel");
    check(driver().cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      shared_bytes),
          "give a kernel its shared memory");
    return kernel;
  };
#define KVX_FIND(name) find(#name),
  return {KVX_KERNELS(KVX_FIND)};
#undef KVX_FIND
}

}  // namespace

std::string why_unusable(int index) {
  if (!driver().absence.empty()) return driver().absence;
  if (is_forked_child()) {
    return "this process was forked after its parent began to use CUDA. Start it with 'spawn'.";
  }
  if (index < 0 || index >= driver().gpus) {
    return text("the GPUs here are numbered 0 to ", driver().gpus - 1, ".");
  }
  const int major = major_capabilities()[index];
  if (major >= 8) return {};
  return text("its compute capability is ", major, ".x, and kvx needs 8.0 (Ampere) or later.");
}

Gpu::Gpu(int number) : index(number), handle(device_at(number)) {
  const Driver& api = driver();
  char words[256] = {};
  size_t bytes = 0;
  check(api.cuDeviceGetName(words, sizeof words - 1, handle), "describe the GPU");
  check(api.cuDeviceTotalMem(&bytes, handle), "describe the GPU");
  name = words;
  memory_bytes = static_cast<int64_t>(bytes);
  multiprocessors = attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  shared_bytes = attribute(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  check(api.cuDevicePrimaryCtxRetain(&context, handle), "open the GPU");
  const InContext current(*this);
  const BesideCapture relaxed;  // the first call may be a captured ops.store
  kernels = load_kernels(shared_bytes);
  check(api.cuStreamCreate(&copies, CU_STREAM_NON_BLOCKING), "make a stream");
  void* record;
  check(api.cuMemHostAlloc(&record, sizeof(Fault), CU_MEMHOSTALLOC_DEVICEMAP), "pin memory");
  fault = new (record) Fault{};
  const char* const wish = std::getenv("KVX_CUDA_VIRTUAL_MEMORY");
  if ((!wish || lowercase_trimmed(wish) != "0") &&
      attribute(handle, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
    const CUmemAllocationProp properties = memory_properties(*this);
    check(api.cuMemGetAllocationGranularity(&bytes, &properties,
                                            CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "describe the GPU");
    granularity = static_cast<int64_t>(bytes);
  }
}

InContext::InContext(const Gpu& gpu) {
  if (is_forked_child()) fail<DeviceError>("CUDA is not available: ", why_unusable(gpu.index));
  check(driver().cuCtxPushCurrent(gpu.context), "use the GPU");
}

InContext::~InContext() {
  CUcontext own;
  driver().cuCtxPopCurrent(&own);
}

}  // namespace kvx::cuda
