// The driver's functions, as cuda.h declares them.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "streams.h"

using namespace emulator;

namespace {

constexpr CUresult kDone = CUDA_SUCCESS, kRefused = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;

struct Function {
  const Kernel* kernel;
  int gpu;
  int shared_bytes = 48 << 10;
};

auto& pinned = *new std::map<const void*, size_t>;

template <class T, class Handle>
T& of(Handle handle) {
  return *reinterpret_cast<T*>(handle);
}
template <class Handle, class T>
CUresult give(Handle* handle, T* object) {
  *handle = reinterpret_cast<Handle>(object);
  return kDone;
}
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

bool is_pinned(const void* at) {
  auto after = pinned.upper_bound(at);
  return after != pinned.begin() &&
         (--after, at < static_cast<const char*>(after->first) + after->second);
}

// KVX_EMULATOR_FAIL names a function that fails for as long as it is set.
bool is_told_to_fail(std::string_view name) {
  const char* const told = std::getenv("KVX_EMULATOR_FAIL");
  return told && told == name;
}

}  // namespace

extern "C" {

int64_t kvx_emulator_count(const char* name) {
  const Call call("count");
  return counts()[name];
}

CUresult cuInit(unsigned) { return is_told_to_fail("cuInit") ? CUDA_ERROR_NO_DEVICE : kDone; }
CUresult cuDriverGetVersion(int* version) {
  return *version = is_told_to_fail("cuDriverGetVersion") ? 11080 : CUDA_VERSION, kDone;
}
CUresult cuGetErrorString(CUresult result, const char** words) {
  return *words = result == kRefused ? "not permitted in a capture" : "an emulated failure", kDone;
}
CUresult cuDeviceGetCount(int* count) { return *count = std::size(kGpus), kDone; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, kDone; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return std::snprintf(name, size, "CUDA emulator"), kDone;
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = memory_bytes(), kDone; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (const Model& model = kGpus[device]; which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = model.major, kDone;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *value = model.multiprocessors, kDone;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return *value = model.shared_bytes, kDone;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return *value = model.has_virtual_memory, kDone;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &const_cast<Model&>(kGpus[device]));
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return Call::contexts().push_back(&of<const Model>(context) - kGpus), kDone;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  require(!Call::contexts().empty(), "there is no context to pop");
  return Call::contexts().pop_back(), kDone;
}
CUresult cuCtxSynchronize() {
  Call call("waits");
  return call.is_refused(true) ? kRefused : (call.drain_gpu(), kDone);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  require(std::memcmp(image, "\x50\xed\x55\xba", 4) == 0, "the module is no fat binary");
  return give(module, new int(Call("modules").gpu()));
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto found = std::ranges::find(kernels(), std::string_view(name), &Kernel::name);
  return found == kernels().end() ? CUDA_ERROR_NOT_FOUND
                                  : give(function, new Function{&*found, of<int>(module)});
}
CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) {
  Function& function = of<Function>(handle);
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
      value > kGpus[function.gpu].shared_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return function.shared_bytes = value, kDone;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return *value = 80, which == CU_FUNC_ATTRIBUTE_PTX_VERSION ? kDone : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction handle, int threads,
                                                     size_t bytes) {
  const Call call("occupancy");
  const Kernel& kernel = *of<Function>(handle).kernel;
  const int fitting = (kGpus[call.gpu()].shared_bytes + 1024) / (bytes + 1024);
  return *blocks = std::min(kernel.most_blocks * kernel.most_threads / threads, fitting), kDone;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters,
                          void**) {
  const auto [x, y, z] = std::array{config->gridDimX, config->gridDimY, config->gridDimZ};
  const unsigned threads = config->blockDimX, shared_bytes = config->sharedMemBytes;
  require(config->numAttrs == 0, "only sm_90 and later start a kernel early");
  const Function& function = of<Function>(handle);
  const Kernel& kernel = *function.kernel;
  const Call call("launches");
  if (is_told_to_fail(kernel.name)) return CUDA_ERROR_LAUNCH_FAILED;
  require(function.gpu == call.gpu(), "another GPU has", kernel.name);
  require(x && y && z && x <= INT32_MAX && y < 65536 && z < 65536 &&
              threads <= unsigned(kernel.most_threads) && config->blockDimY == 1 &&
              config->blockDimZ == 1 && shared_bytes <= unsigned(function.shared_bytes) &&
              kernel.argument_bytes <= 4096,
          "a launch passes a limit:", kernel.name);
  ++counts()[kernel.name];
  counts()[std::string("blocks of ") + kernel.name] += int64_t{x} * y * z;
  std::vector<char> arguments(kernel.argument_bytes);
  std::memcpy(arguments.data(), parameters[0], kernel.argument_bytes);
  Call::submit_to_gpu(call.stream(config->hStream), [=, &kernel, grid = std::array{x, y, z}] {
    launch(kernel, arguments.data(), grid, threads, shared_bytes);
  });
  return kDone;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void* argument, unsigned) {
  const Call call("callbacks");
  if (call.stream(stream).capture && call.is_refused(true)) return kRefused;
  Call::submit(call.stream(stream), [=](Lock&) { function(stream, kDone, argument); });
  return kDone;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  const Call call("holds");
  require(flags == CU_STREAM_WAIT_VALUE_GEQ && is_pinned(pointer(address)),
          "a wait is not emulated");
  Call::submit(call.stream(stream), [=](Lock& lock) {
    open_memory(-1);
    lock.unlock();
    while (static_cast<int32_t>(of<std::atomic<uint32_t>>(address) - value) < 0)
      std::this_thread::yield();
    lock.lock();
  });
  return kDone;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, Call::mode), kDone;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return give(stream, &Call("streams").make_stream());
}
CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  const Call call("ids");
  return call.stream(handle).capture && call.is_refused() ? kRefused
                                                          : (*id = call.stream(handle).id, kDone);
}
CUresult cuStreamSynchronize(CUstream handle) {
  Call call("waits");
  if (call.is_refused()) return kRefused;
  return call.drain(call.stream(handle), call.stream(handle).submitted), kDone;
}
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  const Call call("orderings");
  if (call.stream(handle).capture && call.is_refused()) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  for (const Point point : of<Event>(event).points) {
    Call::submit(call.stream(handle),
                 [point](Lock& lock) { Call::drain(lock, *point.stream, point.after); });
  }
  return kDone;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return give(event, new Event{Call("events").gpu()});
}
// In a capture, the event would belong to the graph, and be of no use outside it.
CUresult cuEventRecord(CUevent event, CUstream handle) {
  const Call call("records");
  Stream& stream = call.stream(handle);
  require(of<Event>(event).gpu == stream.gpu, "an event is recorded on another GPU");
  if (stream.capture && call.is_refused()) return kRefused;
  return of<Event>(event) = {stream.gpu, {{&stream, stream.submitted}}}, kDone;
}
CUresult cuCtxRecordEvent(CUcontext, CUevent event) {
  const Call call("records");
  if (call.is_refused(true)) return kRefused;
  return of<Event>(event).points = call.ends_of_streams(), kDone;
}
CUresult cuEventQuery(CUevent handle) {
  const Call call("queries");
  const Event& event = of<Event>(handle);
  if (call.is_refused()) return kRefused;
  const auto is_reached = [](Point point) { return point.stream->done >= point.after; };
  return std::ranges::all_of(event.points, is_reached) ? kDone : CUDA_ERROR_NOT_READY;
}
CUresult cuEventSynchronize(CUevent handle) {
  Call call("waits");
  const Event event = of<Event>(handle);
  if (call.is_refused()) return kRefused;
  for (const Point point : event.points) call.drain(*point.stream, point.after);
  return kDone;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  const bool is_on = Call("looks").stream(handle).capture;
  return *status = is_on ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, kDone;
}
CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
  return Call("captures").stream(handle).capture = new Graph, kDone;
}
CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  Graph* const made = std::exchange(Call("captures").stream(handle).capture, nullptr);
  return made->is_broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : give(graph, made);
}
CUresult cuGraphInstantiate(CUgraphExec* program, CUgraph graph, unsigned long long) {
  return give(program, graph);
}
CUresult cuGraphLaunch(CUgraphExec program, CUstream handle) {
  const Call call("replays");
  for (const Step& step : of<Graph>(program).steps) Call::submit(call.stream(handle), step);
  return kDone;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const Call call("allocations");
  return call.is_refused() ? kRefused : allocate(call.gpu(), bytes, address);
}
// The real one may wait for the GPU, but does not promise to.
CUresult cuMemFree(CUdeviceptr address) {
  const Call call("frees");
  call.gpu();
  return call.is_refused() ? kRefused : (emulator::free(address), kDone);
}
CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  const Call call("allocations");
  call.gpu();
  if (call.is_refused()) return kRefused;
  return pinned[*data = std::memset(new char[bytes], kPoison, bytes)] = bytes, kDone;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *bytes = kGranularity, kDone;
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  const Call call("ranges");
  if (is_told_to_fail("cuMemAddressReserve")) return CUDA_ERROR_OUT_OF_MEMORY;
  return call.is_refused() ? kRefused : reserve_range(bytes, address);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  const Call call("frees");
  return call.is_refused() ? kRefused : (free_range(address, bytes), kDone);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  const Call call("allocations");
  if (is_told_to_fail("cuMemCreate")) return CUDA_ERROR_OUT_OF_MEMORY;
  return call.is_refused() ? kRefused : create_pages(properties->location.id, bytes, handle);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Call call("frees");
  return release_pages(handle), kDone;
}
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const Call call("mappings");
  return map_pages(address, bytes, handle), kDone;
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t) {
  const Call call("mappings");
  if (is_told_to_fail("cuMemSetAccess")) return CUDA_ERROR_OUT_OF_MEMORY;
  return allow_access(access->location.id, address, bytes), kDone;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  const Call call("frees");
  return call.is_refused() ? kRefused : (unmap_pages(address, bytes), kDone);
}

// Pageable memory is read at once, and pinned memory when the copy runs.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  const Call call("uploads");
  require_device_range(call.gpu(), to, bytes);
  std::string staged;
  if (!is_pinned(from)) staged.assign(static_cast<const char*>(from), bytes);
  Call::submit_to_gpu(call.stream(stream), [=, staged = std::move(staged)] {
    std::memcpy(pointer(to), staged.empty() ? from : staged.data(), bytes);
  });
  return kDone;
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const Call call("downloads");
  require_device_range(call.gpu(), from, bytes);
  Call::submit_to_gpu(call.stream(stream), [=] { std::memcpy(to, pointer(from), bytes); });
  return kDone;
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const Call call("copies");
  require_device_range(call.gpu(), to, bytes);
  require_device_range(call.gpu(), from, bytes);
  counts()["copied bytes"] += bytes;
  Call::submit_to_gpu(call.stream(stream), [=] { std::memcpy(pointer(to), pointer(from), bytes); });
  return kDone;
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  const Call call("fills");
  require_device_range(call.gpu(), to, bytes);
  Call::submit_to_gpu(call.stream(stream), [=] { std::memset(pointer(to), byte, bytes); });
  return kDone;
}

}  // extern "C"
