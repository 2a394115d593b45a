#include "metal/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

// The symbols are hidden because MLX carries its own copy of metal-cpp into the same process.
#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#include <Foundation/Foundation.hpp>
#include <Metal/Metal.hpp>

#include "base/arithmetic.h"
#include "base/message.h"

namespace kvx::metal {
namespace {

// Metal autoreleases the result of any call whose name does not start with `new`. A caller's thread
// may have no autorelease pool, so each function here opens one.
class AutoreleaseScope {
 public:
  AutoreleaseScope() : pool_(NS::AutoreleasePool::alloc()->init()) {}
  AutoreleaseScope(const AutoreleaseScope&) = delete;
  AutoreleaseScope& operator=(const AutoreleaseScope&) = delete;
  ~AutoreleaseScope() { pool_->release(); }

 private:
  NS::AutoreleasePool* pool_;
};

// Takes over one reference to the object. `kept` stays alive until that reference is released.
Object adopt(void* object, std::shared_ptr<const void> kept = {}) {
  if (!object) return nullptr;
  return Object(object, [kept = std::move(kept)](void* held) mutable {
    {
      const AutoreleaseScope autorelease;
      static_cast<NS::Object*>(held)->release();
    }
    kept.reset();
  });
}

template <class Type>
Type* as(const Object& object) {
  return static_cast<Type*>(object.get());
}

bool is_forked_child() { return find_gpu()->fork_detector.is_in_child(); }

void check_not_forked() {
  if (!is_forked_child()) return;
  fail<DeviceError>("Metal does not work in a process that was forked after its first use.",
                    " Start the process with spawn, or use device='cpu'.");
}

MTL::Device* mtl_device() {
  check_not_forked();
  return as<MTL::Device>(find_gpu()->device);
}

NS::String* to_string(const char* text) { return NS::String::string(text, NS::UTF8StringEncoding); }

std::string from_string(NS::String* text) {
  const char* const characters = text ? text->utf8String() : nullptr;
  return characters ? characters : "";
}

std::string error_text(NS::Error* error) {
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
  // The GPU is never destroyed, as tensors may outlive the static destructors.
  static const Gpu* const gpu = []() -> const Gpu* {
    const AutoreleaseScope autorelease;
    const Object found = adopt(MTL::CreateSystemDefaultDevice());
    MTL::Device* const device = as<MTL::Device>(found);
    if (!device || !device->hasUnifiedMemory()) return nullptr;
    return new Gpu{
        .device = found,
        .name = from_string(device->name()),
        .max_buffer_bytes = static_cast<int64_t>(device->maxBufferLength()),
        .working_set_bytes = static_cast<int64_t>(device->recommendedMaxWorkingSetSize())};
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
  const AutoreleaseScope autorelease;
  // Metal has no empty buffers.
  const int64_t size = std::max<int64_t>(bytes, 16);
  MTL::Buffer* const buffer = mtl_device()->newBuffer(size, MTL::ResourceStorageModeShared);
  return checked_buffer(adopt(buffer), size);
}

Object wrap_pages(std::byte* pages, int64_t bytes, std::shared_ptr<const void> owner) {
  const int64_t size = round_up(bytes, sysconf(_SC_PAGESIZE));
  check_buffer_size(size);
  const AutoreleaseScope autorelease;
  MTL::Buffer* const buffer =
      mtl_device()->newBuffer(pages, size, MTL::ResourceStorageModeShared, nullptr);
  return checked_buffer(adopt(buffer, std::move(owner)), size);
}

std::byte* contents(void* handle) {
  const AutoreleaseScope autorelease;
  auto* const buffer = static_cast<MTL::Buffer*>(handle);
  if (buffer->storageMode() != MTL::StorageModeShared) return nullptr;
  return static_cast<std::byte*>(buffer->contents());
}

int64_t buffer_bytes(void* buffer) { return static_cast<MTL::Buffer*>(buffer)->length(); }

Object compile_library(const std::string& source) {
  const AutoreleaseScope autorelease;
  const Object settings = adopt(MTL::CompileOptions::alloc()->init());
  MTL::CompileOptions* const options = as<MTL::CompileOptions>(settings);
  // The kernels rely on infinities and NaN. Older systems have only the first of these switches.
  options->setFastMathEnabled(false);
  if (__builtin_available(macOS 15, iOS 18, *)) {
    options->setMathMode(MTL::MathModeSafe);
    options->setMathFloatingPointFunctions(MTL::MathFloatingPointFunctionsPrecise);
  }
  options->setLanguageVersion(MTL::LanguageVersion3_0);
  NS::Error* error = nullptr;
  const Object library =
      adopt(mtl_device()->newLibrary(to_string(source.c_str()), options, &error));
  if (library) return library;
  fail<DeviceError>("Metal cannot compile kvx's kernels for ", find_gpu()->name,
                    ". Use device='cpu', and report this: ", error_text(error));
}

Object make_pipeline(const Object& library, const char* kernel, int threads) {
  const AutoreleaseScope autorelease;
  const Object function = adopt(as<MTL::Library>(library)->newFunction(to_string(kernel)));
  NS::Error* error = nullptr;
  Object pipeline;
  if (function) {
    pipeline = adopt(mtl_device()->newComputePipelineState(as<MTL::Function>(function), &error));
  }
  const MTL::ComputePipelineState* const state = as<MTL::ComputePipelineState>(pipeline);
  const bool can_run = state && state->threadExecutionWidth() == 32 &&
                       std::cmp_less_equal(threads, state->maxTotalThreadsPerThreadgroup());
  if (can_run) return pipeline;
  const std::string reason =
      state ? text("it needs ", threads, " threads in SIMD groups of 32") : error_text(error);
  fail<DeviceError>(find_gpu()->name, " cannot run the kernel ", kernel, ": ", reason,
                    ". kvx needs an M1, an A14 or a later chip. Use device='cpu'.");
}

void Commands::use_queue(void* handle) {
  const AutoreleaseScope autorelease;
  auto* const queue = static_cast<MTL::CommandQueue*>(handle);
  if (queue->device() != mtl_device()) {
    fail("Cache: metal_queue is not a queue of Metal's default GPU.");
  }
  queue_ = adopt(queue->retain());
  is_in_host_queue_ = true;
}

void Commands::ensure_command_buffer() {
  const AutoreleaseScope autorelease;
  open_command_buffer();
}

void* Commands::open_command_buffer() {
  if (last_is_open_) return command_buffers_.back().get();
  if (!queue_) queue_ = adopt(mtl_device()->newCommandQueue());
  MTL::CommandBuffer* const buffer =
      queue_ ? as<MTL::CommandQueue>(queue_)->commandBuffer() : nullptr;
  if (!buffer) fail<DeviceError>("Metal refused a command buffer. Free some caches.");
  command_buffers_.push_back(adopt(buffer->retain()));
  last_is_open_ = true;
  return buffer;
}

// The encoder's launches are serial: each sees all that the earlier ones wrote.
void Commands::begin_encoding() {
  auto* const buffer = static_cast<MTL::CommandBuffer*>(open_command_buffer());
  MTL::ComputeCommandEncoder* const encoder = buffer->computeCommandEncoder();
  if (!encoder) fail<DeviceError>("Metal refused a command encoder. Free some caches.");
  try {
    encoder_ = adopt(encoder->retain());
  } catch (...) {
    // Metal aborts if an encoder is dropped while it is open.
    encoder->endEncoding();
    throw;
  }
}

void Commands::launch(const Launch& launch) {
  check_not_forked();
  const AutoreleaseScope autorelease;
  if (!encoder_) begin_encoding();
  auto* const encoder = as<MTL::ComputeCommandEncoder>(encoder_);
  encoder->setComputePipelineState(static_cast<MTL::ComputePipelineState*>(launch.pipeline));
  encoder->setBytes(launch.arguments.data(), launch.arguments.size(), 0);
  for (size_t i = 0; i < launch.buffers.size(); ++i) {
    const Binding& binding = launch.buffers[i];
    encoder->setBuffer(static_cast<MTL::Buffer*>(binding.buffer), binding.offset, i + 1);
  }
  const auto [x, y, z] = launch.threadgroups;
  encoder->dispatchThreadgroups(MTL::Size(x, y, z), MTL::Size(launch.threads, 1, 1));
}

void Commands::copy(void* to, Binding from, int64_t bytes) {
  end_encoding();
  const AutoreleaseScope autorelease;
  auto* const blit = static_cast<MTL::CommandBuffer*>(open_command_buffer())->blitCommandEncoder();
  if (!blit) fail<DeviceError>("Metal refused a command encoder. Free some caches.");
  blit->copyFromBuffer(static_cast<MTL::Buffer*>(from.buffer), from.offset,
                       static_cast<MTL::Buffer*>(to), 0, bytes);
  blit->endEncoding();
}

void Commands::end_encoding() noexcept {
  if (!encoder_) return;
  const AutoreleaseScope autorelease;
  as<MTL::ComputeCommandEncoder>(encoder_)->endEncoding();
  encoder_.reset();
}

void Commands::submit() noexcept {
  if (!last_is_open_) return;
  end_encoding();
  const AutoreleaseScope autorelease;
  as<MTL::CommandBuffer>(command_buffers_.back())->commit();
  last_is_open_ = false;
}

void Commands::finish() noexcept {
  if (is_forked_child()) return;
  submit();
  for (const Object& buffer : command_buffers_) {
    const AutoreleaseScope autorelease;
    as<MTL::CommandBuffer>(buffer)->waitUntilCompleted();
  }
}

void Commands::wait() {
  if (command_buffers_.empty()) return;
  check_not_forked();
  finish();
  const AutoreleaseScope autorelease;
  const std::vector<Object> finished = std::exchange(command_buffers_, {});
  for (const Object& object : finished) {
    auto* const buffer = as<MTL::CommandBuffer>(object);
    if (buffer->status() == MTL::CommandBufferStatusCompleted) continue;
    // A queue that has failed may refuse all later work.
    if (!is_in_host_queue_) queue_.reset();
    fail<DeviceError>("the GPU failed: ", error_text(buffer->error()), ".",
                      cause_of(buffer->error()));
  }
}

}  // namespace kvx::metal
