#include "cuda/gpu.h"

#include <atomic>
#include <cstdlib>

#include "base/message.h"
#include "cuda/backend.h"
#include "cuda/plane.h"

// The assembler embeds the binary that nvcc made of kernels/module.cu.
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

// Every call on a GPU looks its device up, so the driver's answer is kept. Each GPU is asked on its
// own, so that a broken one does not take the others with it.
int major_capability(int index) {
  static std::atomic<int>* const known = new std::atomic<int>[driver().gpus]();
  if (known[index] == 0) {
    known[index] = attribute(device_at(index), CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  }
  return known[index];
}

std::string name_of(CUdevice device) {
  char name[256] = {};
  check(driver().cuDeviceGetName(name, sizeof name - 1, device), "describe the GPU");
  return name;
}

int64_t memory_of(CUdevice device) {
  size_t bytes = 0;
  check(driver().cuDeviceTotalMem(&bytes, device), "describe the GPU");
  return static_cast<int64_t>(bytes);
}

bool is_set_to(const char* variable, const char* value) {
  const char* const setting = std::getenv(variable);
  return setting && lowercase_trimmed(setting) == value;
}

// Returns 0 if the GPU has no virtual memory, or the user has turned it off.
int64_t virtual_page_size(const Gpu& gpu) {
  if (gpu.allocates_exactly || is_set_to("KVX_CUDA_VIRTUAL_MEMORY", "0")) return 0;
  if (!attribute(gpu.handle, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) return 0;
  const CUmemAllocationProp properties = memory_properties(gpu);
  size_t bytes = 0;
  check(driver().cuMemGetAllocationGranularity(&bytes, &properties,
                                               CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "describe the GPU");
  return static_cast<int64_t>(bytes);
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

// Asks about the kernel's loaded image and not about the GPU, as an image for an older GPU lacks
// the instructions. Drivers before CUDA 12.3 cannot capture such a launch.
bool can_start_early(CUfunction kernel) {
  int capability = 0;
  check(driver().cuFuncGetAttribute(&capability, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel),
        "describe a kernel");
  return capability >= 90 && driver().version >= 12030;
}

}  // namespace

std::string why_unusable(int index) {
  if (!driver().why_no_gpus.empty()) return driver().why_no_gpus;
  if (is_forked_child()) {
    return "this process was forked after its parent began to use CUDA. Start it with 'spawn'.";
  }
  if (index < 0 || index >= driver().gpus) {
    return text("the GPUs here are numbered 0 to ", driver().gpus - 1, ".");
  }
  const int major = major_capability(index);
  if (major >= 8) return {};
  return text("its compute capability is ", major, ".x, and kvx needs 8.0 (Ampere) or later.");
}

Gpu::Gpu(int number) : index(number), handle(device_at(number)) {
  name = name_of(handle);
  memory_bytes = memory_of(handle);
  multiprocessors = attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  shared_bytes = attribute(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  check(driver().cuDevicePrimaryCtxRetain(&context, handle), "open the GPU");

  const InContext current(*this);
  // The first call on a GPU may be an ops.store that is being captured.
  const BesideCapture relaxed;
  kernels = load_kernels(shared_bytes);
  check(driver().cuStreamCreate(&copies, CU_STREAM_NON_BLOCKING), "make a stream");
  void* fault_memory;
  check(driver().cuMemHostAlloc(&fault_memory, sizeof(Fault), CU_MEMHOSTALLOC_DEVICEMAP),
        "pin memory");
  fault = new (fault_memory) Fault{};
  starts_kernels_early = can_start_early(kernels.decode_128);
  allocates_exactly = is_set_to("KVX_CUDA_EXACT_ALLOCATIONS", "1");
  granularity = virtual_page_size(*this);
}

InContext::InContext(const Gpu& gpu) {
  if (is_forked_child()) fail<DeviceError>("CUDA is not available: ", why_unusable(gpu.index));
  check(driver().cuCtxPushCurrent(gpu.context), "use the GPU");
}

InContext::~InContext() {
  CUcontext popped;
  driver().cuCtxPopCurrent(&popped);
}

}  // namespace kvx::cuda
