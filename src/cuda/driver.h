// NVIDIA's driver, which is loaded on first use. kvx links no CUDA library, so that the same build
// runs on a machine without one.
#pragma once

#include <cuda.h>

#include <string>

#include "base/fork_safe_mutex.h"

namespace kvx::cuda {

// The functions that kvx calls. The macros of cuda.h rename some to their current versions, here
// and at each use.
// clang-format off
#define KVX_DRIVER_FUNCTIONS(X)                                                                  \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet)         \
  X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain)     \
  X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize) X(cuModuleLoadData)                 \
  X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuOccupancyMaxActiveBlocksPerMultiprocessor)    \
  X(cuStreamAddCallback) X(cuStreamCreate) X(cuStreamGetId)                                      \
  X(cuStreamIsCapturing) X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuEventCreate)            \
  X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) X(cuMemAlloc) X(cuMemFree)              \
  X(cuMemHostAlloc) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync)               \
  X(cuMemsetD8Async) X(cuMemGetAllocationGranularity) X(cuMemAddressReserve)                     \
  X(cuMemAddressFree) X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) \
  X(cuStreamWaitValue32) X(cuThreadExchangeStreamCaptureMode) X(cuLaunchKernelEx)                \
  X(cuFuncGetAttribute)
// clang-format on

struct Driver {
#define KVX_DECLARE(name) decltype(&::name) name = nullptr;
  KVX_DRIVER_FUNCTIONS(KVX_DECLARE)
#undef KVX_DECLARE

  // It is null before CUDA 12.5.
  CUresult (*cuCtxRecordEvent)(CUcontext, CUevent) = nullptr;

  int version = 0;  // as 12030 for CUDA 12.3
  int gpus = 0;
  std::string why_no_gpus;  // empty if there are any
  ForkDetector fork_detector;
};

const Driver& driver();
// Whether this process was forked after the driver was loaded, and so cannot use it.
bool is_forked_child();

// Throws CacheFullError or DeviceError for a failure, saying that CUDA "could not `action`".
void check(CUresult result, const char* action);

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace kvx::cuda
