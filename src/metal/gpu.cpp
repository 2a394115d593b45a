#include "metal/gpu.h"

#include <objc/runtime.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/message.h"
#include "metal/objc.h"

extern "C" void* MTLCreateSystemDefaultDevice();

namespace kvx::metal {
namespace {

void* usable_device() {
  check_not_forked();
  return find_gpu()->device.get();
}

Object make_object(const char* class_name) {
  return adopt(send<"init">(send<"alloc">(objc_lookUpClass(class_name))));
}

void* to_string(const char* characters) {
  return send<"stringWithCString:encoding:">(objc_lookUpClass("NSString"), characters,
                                             Unsigned{kUTF8StringEncoding});
}

std::string from_string(void* string) {
  const char* const characters = string ? send<"UTF8String", const char*>(string) : nullptr;
  return characters ? characters : "";
}

Object checked_buffer(void* buffer, int64_t bytes) {
  if (buffer) return adopt(buffer);
  fail<CacheFullError>("Metal refused a buffer of ", bytes_text(bytes),
                       ". Free or truncate a sequence, or use a smaller format.");
}

}  // namespace

Object adopt(void* object) {
  if (!object) return nullptr;
  return Object(object, [](void* held) {
    const AutoreleaseScope autorelease;
    send<"release", void>(held);
  });
}

Object retain(void* object) { return object ? adopt(send<"retain">(object)) : nullptr; }

int64_t reference_count(void* object) { return send<"retainCount", Unsigned>(object); }

std::string error_text(void* error) {
  const AutoreleaseScope autorelease;
  return error ? from_string(send<"localizedDescription">(error)) : "no reason given";
}

const Gpu* find_gpu() {
  // The GPU is never destroyed, as tensors may outlive the static destructors.
  static const Gpu* const gpu = []() -> const Gpu* {
    const AutoreleaseScope autorelease;
    const Object found = adopt(MTLCreateSystemDefaultDevice());
    void* const device = found.get();
    if (!device || !send<"hasUnifiedMemory", bool>(device)) return nullptr;
    return new Gpu{
        .device = found,
        .name = from_string(send<"name">(device)),
        .max_buffer_bytes = static_cast<int64_t>(send<"maxBufferLength", Unsigned>(device)),
        .working_set_bytes =
            static_cast<int64_t>(send<"recommendedMaxWorkingSetSize", uint64_t>(device))};
  }();
  return gpu;
}

void check_not_forked() {
  if (!find_gpu()->fork_detector.is_in_child()) return;
  fail<DeviceError>("Metal does not work in a process that was forked after its first use.",
                    " Start the process with spawn, or use device='cpu'.");
}

void check_buffer_size(int64_t bytes) {
  if (bytes <= find_gpu()->max_buffer_bytes) return;
  fail<CacheFullError>("a buffer of ", bytes_text(bytes), " is needed, but this GPU's ",
                       "maxBufferLength is ", bytes_text(find_gpu()->max_buffer_bytes),
                       ". Hold fewer tokens in one cache, or use a smaller format or the CPU.");
}

Object make_buffer(int64_t bytes) {
  check_buffer_size(bytes);
  const AutoreleaseScope autorelease;
  // Metal has no empty buffers.
  const Unsigned size = std::max<int64_t>(bytes, 16);
  return checked_buffer(send<"newBufferWithLength:options:">(usable_device(), size,
                                                             Unsigned{kResourceStorageModeShared}),
                        size);
}

Object wrap_pages(std::byte* pages, int64_t bytes, std::shared_ptr<const void> owner) {
  const Unsigned size = round_up(bytes, sysconf(_SC_PAGESIZE));
  check_buffer_size(size);
  const AutoreleaseScope autorelease;
  // Metal copies the block, with its own copy of `owner`, and releases it with the buffer.
  const auto deallocator = ^(void*, Unsigned) {
    (void)owner;
  };
  return checked_buffer(
      send<"newBufferWithBytesNoCopy:length:options:deallocator:">(
          usable_device(), pages, size, Unsigned{kResourceStorageModeShared}, deallocator),
      size);
}

std::byte* contents(void* buffer) {
  const AutoreleaseScope autorelease;
  if (send<"storageMode", Unsigned>(buffer) != kStorageModeShared) return nullptr;
  return send<"contents", std::byte*>(buffer);
}

int64_t buffer_bytes(void* buffer) { return send<"length", Unsigned>(buffer); }

Object compile_library(const std::string& source) {
  const AutoreleaseScope autorelease;
  const Object settings = make_object("MTLCompileOptions");
  void* const options = settings.get();
  // The kernels rely on infinities and NaN. Older systems have only the first of these switches.
  send<"setFastMathEnabled:", void>(options, false);
  if (responds_to<"setMathMode:">(options)) {
    send<"setMathMode:", void>(options, long{kMathModeSafe});
    send<"setMathFloatingPointFunctions:", void>(options, long{kMathFloatingPointFunctionsPrecise});
  }
  send<"setLanguageVersion:", void>(options, Unsigned{kLanguageVersion3_0});
  void* error = nullptr;
  const Object library = adopt(send<"newLibraryWithSource:options:error:">(
      usable_device(), to_string(source.c_str()), options, &error));
  if (library) return library;
  fail<DeviceError>("Metal cannot compile kvx's kernels for ", find_gpu()->name,
                    ". Use device='cpu', and report this: ", error_text(error));
}

Object make_pipeline(const Object& library, const char* kernel, std::span<const bool> options,
                     int threads) {
  const AutoreleaseScope autorelease;
  const Object constants = make_object("MTLFunctionConstantValues");
  for (Unsigned index = 0; index < options.size(); ++index) {
    send<"setConstantValue:type:atIndex:", void>(constants.get(), &options[index],
                                                 Unsigned{kDataTypeBool}, index);
  }
  void* error = nullptr;
  const Object function = adopt(send<"newFunctionWithName:constantValues:error:">(
      library.get(), to_string(kernel), constants.get(), &error));
  Object pipeline;
  if (function) {
    pipeline = adopt(send<"newComputePipelineStateWithFunction:error:">(usable_device(),
                                                                        function.get(), &error));
  }
  void* const state = pipeline.get();
  const bool can_run =
      state && send<"threadExecutionWidth", Unsigned>(state) == 32 &&
      std::cmp_less_equal(threads, send<"maxTotalThreadsPerThreadgroup", Unsigned>(state));
  if (can_run) return pipeline;
  const std::string reason =
      state ? text("it needs ", threads, " threads in SIMD groups of 32") : error_text(error);
  fail<DeviceError>(find_gpu()->name, " cannot run the kernel ", kernel, ": ", reason,
                    ". kvx needs an M1, an A14 or a later chip. Use device='cpu'.");
}

}  // namespace kvx::metal
