#include "metal/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>

// MLX carries its own copy of metal-cpp into the same process.
#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#include <Foundation/Foundation.hpp>
#include <Metal/Metal.hpp>

#include "backend/limits.h"
#include "base/fork_safe_mutex.h"
#include "base/message.h"

namespace kvx::metal {
namespace {

// Metal autoreleases what it does not name `new`, and a caller's thread may have no pool.
class AutoreleaseScope {
 public:
  AutoreleaseScope() : pool_(NS::AutoreleasePool::alloc()->init()) {}
  AutoreleaseScope(const AutoreleaseScope&) = delete;
  AutoreleaseScope& operator=(const AutoreleaseScope&) = delete;
  ~AutoreleaseScope() { pool_->release(); }

 private:
  NS::AutoreleasePool* pool_;
};

// Takes over one reference. `kept` lives until that is released.
Object own(void* object, std::shared_ptr<const void> kept = {}) {
  if (!object) return nullptr;
  return Object(object, [kept = std::move(kept)](void* held) mutable {
    {
      const AutoreleaseScope pool;
      static_cast<NS::Object*>(held)->release();
    }
    kept.reset();
  });
}

template <class Type>
Type* as(const Object& object) {
  return static_cast<Type*>(object.get());
}

std::atomic<int64_t> forks_at_first_use = -1;

bool is_forked_child() { return forks_at_first_use >= 0 && forks_at_first_use != forks_so_far(); }

void check_process() {
  if (!is_forked_child()) return;
  fail<DeviceError>("Metal does not work in a process that was forked after its first use.",
                    " Start the process with spawn, or use device='cpu'.");
}

MTL::Device* device() {
  check_process();
  return as<MTL::Device>(find_gpu()->device);
}

NS::String* to_string(const char* text) { return NS::String::string(text, NS::UTF8StringEncoding); }

std::string from_string(NS::String* text) {
  const char* const characters = text ? text->utf8String() : nullptr;
  return characters ? characters : "";
}

std::string describe(NS::Error* error) {
  return error ? from_string(error->localizedDescription()) : "no reason given";
}

Object checked_buffer(Object buffer, int64_t bytes) {
  if (buffer) return buffer;
  fail<CacheFullError>("Metal refused a buffer of ", bytes_text(bytes),
                       ". Free or truncate a sequence, or use a smaller format.");
}

const char* cause_of(NS::Error* error) {
  switch (error ? error->code() : 0) {
    case MTL::CommandBufferErrorAccessRevoked:
    case MTL::CommandBufferErrorNotPermitted:
      return " The system withdrew the GPU, as iOS does from an app in the background.";
    case MTL::CommandBufferErrorOutOfMemory:
      return " The GPU is out of memory: hold fewer tokens, or use a smaller format.";
    case MTL::CommandBufferErrorTimeout:
      return " The work took too long: pass the prompt in smaller chunks.";
    default:
      return "";
  }
}

}  // namespace

const Gpu* find_gpu() {
  // Kept for good: arrays may outlive the static destructors.
  static const Gpu* const gpu = []() -> const Gpu* {
    const AutoreleaseScope pool;
    const Object found = own(MTL::CreateSystemDefaultDevice());
    MTL::Device* const device = as<MTL::Device>(found);
    if (!device || !device->hasUnifiedMemory()) return nullptr;
    forks_at_first_use = forks_so_far();
    return new Gpu{found, from_string(device->name()),
                   static_cast<int64_t>(device->maxBufferLength()),
                   static_cast<int64_t>(device->recommendedMaxWorkingSetSize())};
  }();
  return gpu;
}

void check_buffer_size(int64_t bytes) {
  if (bytes <= find_gpu()->max_buffer_bytes) return;
  fail<CacheFullError>("a buffer of ", bytes_text(bytes), " is needed, but this GPU's ",
                       "maxBufferLength is ", bytes_text(find_gpu()->max_buffer_bytes),
                       ". Hold fewer tokens in one cache, or use a smaller format or the CPU.");
}

Object make_buffer(int64_t bytes) {
  check_buffer_size(bytes);
  const AutoreleaseScope pool;
  const int64_t size = std::max<int64_t>(bytes, 16);  // Metal has no empty buffers
  return checked_buffer(own(device()->newBuffer(size, MTL::ResourceStorageModeShared)), size);
}

Object wrap_pages(std::byte* pages, int64_t bytes, std::shared_ptr<const void> owner) {
  const int64_t size = round_up(bytes, sysconf(_SC_PAGESIZE));
  check_buffer_size(size);
  const AutoreleaseScope pool;
  MTL::Buffer* const buffer =
      device()->newBuffer(pages, size, MTL::ResourceStorageModeShared, nullptr);
  return checked_buffer(own(buffer, std::move(owner)), size);
}

std::byte* contents(void* handle) {
  const AutoreleaseScope pool;
  auto* const buffer = static_cast<MTL::Buffer*>(handle);
  if (buffer->storageMode() != MTL::StorageModeShared) return nullptr;
  return static_cast<std::byte*>(buffer->contents());
}

int64_t buffer_bytes(void* buffer) { return static_cast<MTL::Buffer*>(buffer)->length(); }

Object compile_library(const std::string& source) {
  const AutoreleaseScope pool;
  const Object settings = own(MTL::CompileOptions::alloc()->init());
  MTL::CompileOptions* const options = as<MTL::CompileOptions>(settings);
  // The kernels rely on infinities and NaN. The older switch is all that older systems have.
  options->setFastMathEnabled(false);
  if (__builtin_available(macOS 15, iOS 18, *)) {
    options->setMathMode(MTL::MathModeSafe);
    options->setMathFloatingPointFunctions(MTL::MathFloatingPointFunctionsPrecise);
  }
  options->setLanguageVersion(MTL::LanguageVersion3_0);
  NS::Error* error = nullptr;
  const Object library = own(device()->newLibrary(to_string(source.c_str()), options, &error));
  if (library) return library;
  fail<DeviceError>("Metal cannot compile kvx's kernels for ", find_gpu()->name,
                    ". Use device='cpu', and report this: ", describe(error));
}

Object make_pipeline(const Object& library, const char* kernel, int threads) {
  const AutoreleaseScope pool;
  const Object function = own(as<MTL::Library>(library)->newFunction(to_string(kernel)));
  NS::Error* error = nullptr;
  const Object pipeline = own(
      function ? device()->newComputePipelineState(as<MTL::Function>(function), &error) : nullptr);
  const MTL::ComputePipelineState* const state = as<MTL::ComputePipelineState>(pipeline);
  if (state && state->threadExecutionWidth() == 32 &&
      std::cmp_less_equal(threads, state->maxTotalThreadsPerThreadgroup())) {
    return pipeline;
  }
  fail<DeviceError>(
      find_gpu()->name, " cannot run the kernel ", kernel, ": ",
      state ? text("it needs ", threads, " threads in SIMD groups of 32") : describe(error),
      ". kvx needs an M1, an A14 or a later chip. Use device='cpu'.");
}

void Commands::use_queue(void* handle) {
  const AutoreleaseScope pool;
  auto* const queue = static_cast<MTL::CommandQueue*>(handle);
  if (queue->device() != device())
    fail("Cache: metal_queue is not a queue of Metal's default GPU.");
  queue_ = own(queue->retain());
  is_shared_ = true;
}

void Commands::touch() {
  const AutoreleaseScope pool;
  open_buffer();
}

void* Commands::open_buffer() {
  if (last_is_open_) return buffers_.back().get();
  if (!queue_) queue_ = own(device()->newCommandQueue());
  MTL::CommandBuffer* const buffer =
      queue_ ? as<MTL::CommandQueue>(queue_)->commandBuffer() : nullptr;
  if (!buffer) fail<DeviceError>("Metal refused a command buffer. Free some caches.");
  buffers_.push_back(own(buffer->retain()));
  last_is_open_ = true;
  return buffer;
}

void Commands::launch(const Launch& launch) {
  check_process();
  const AutoreleaseScope pool;
  if (!encoder_) {
    // Its launches are serial: each sees all that the earlier ones wrote.
    auto* const made = static_cast<MTL::CommandBuffer*>(open_buffer())->computeCommandEncoder();
    if (!made) fail<DeviceError>("Metal refused a command encoder. Free some caches.");
    try {
      encoder_ = own(made->retain());
    } catch (...) {
      made->endEncoding();  // Metal aborts on an encoder that is dropped while open
      throw;
    }
  }
  auto* const encoder = as<MTL::ComputeCommandEncoder>(encoder_);
  encoder->setComputePipelineState(static_cast<MTL::ComputePipelineState*>(launch.pipeline));
  encoder->setBytes(launch.arguments.data(), launch.arguments.size(), 0);
  NS::UInteger index = 1;
  for (const Binding& binding : launch.buffers) {
    encoder->setBuffer(static_cast<MTL::Buffer*>(binding.buffer), binding.offset, index++);
  }
  const auto [x, y, z] = launch.threadgroups;
  encoder->dispatchThreadgroups(MTL::Size(x, y, z), MTL::Size(launch.threads, 1, 1));
}

void Commands::copy(void* to, Binding from, int64_t bytes) {
  end_encoding();
  const AutoreleaseScope pool;
  auto* const blit = static_cast<MTL::CommandBuffer*>(open_buffer())->blitCommandEncoder();
  if (!blit) fail<DeviceError>("Metal refused a command encoder. Free some caches.");
  blit->copyFromBuffer(static_cast<MTL::Buffer*>(from.buffer), from.offset,
                       static_cast<MTL::Buffer*>(to), 0, bytes);
  blit->endEncoding();
}

void Commands::end_encoding() noexcept {
  if (!encoder_) return;
  const AutoreleaseScope pool;
  as<MTL::ComputeCommandEncoder>(encoder_)->endEncoding();
  encoder_.reset();
}

void Commands::submit() noexcept {
  if (!last_is_open_) return;
  end_encoding();
  const AutoreleaseScope pool;
  as<MTL::CommandBuffer>(buffers_.back())->commit();
  last_is_open_ = false;
}

void Commands::finish() noexcept {
  if (is_forked_child()) return;
  submit();
  for (const Object& buffer : buffers_) {
    const AutoreleaseScope pool;
    as<MTL::CommandBuffer>(buffer)->waitUntilCompleted();
  }
}

void Commands::wait() {
  if (buffers_.empty()) return;
  check_process();
  finish();
  const AutoreleaseScope pool;
  for (const Object& held : std::exchange(buffers_, {})) {
    auto* const buffer = as<MTL::CommandBuffer>(held);
    if (buffer->status() == MTL::CommandBufferStatusCompleted) continue;
    // A queue that has failed may refuse all later work.
    if (!is_shared_) queue_.reset();
    fail<DeviceError>("the GPU failed: ", describe(buffer->error()), ".",
                      cause_of(buffer->error()));
  }
}

}  // namespace kvx::metal
