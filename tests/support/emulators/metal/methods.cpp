// The Objective-C runtime, and each method of Metal's that kvx calls.
#include <objc/message.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string_view>

#include "objects.h"

namespace emulator {
namespace {

struct Size {
  size_t width, height, depth;
};

constexpr char kPoolClass[] = "NSAutoreleasePool", kOptionsClass[] = "MTLCompileOptions";

Buffer* make_buffer(size_t size, size_t options) {
  require(options == 0, "only shared buffers are emulated");
  require(size > 0 && std::cmp_less_equal(size, controls().max_buffer_bytes.load()),
          "a buffer is empty, or longer than maxBufferLength");
  auto* const buffer = new Buffer;
  buffer->size = size;
  return buffer;
}

Encoder* start_encoding(CommandBuffer* self, SEL) {
  require(self->status == CommandBuffer::kOpen && !std::exchange(self->encoding, true),
          "a command buffer is committed, or has an open encoder");
  auto* const encoder = autoreleased(new Encoder);
  encoder->commands = self;
  return encoder;
}

void encode_launch(Encoder* self, SEL, Size groups, Size threads) {
  require(self->commands && self->kernel, "a launch has no open encoder, or no pipeline");
  const Kernel& kernel = *self->kernel;
  require(groups.width && groups.height && groups.depth && threads.height * threads.depth == 1,
          "an empty grid, or threads that are not in a row, in", kernel.name);
  require(self->arguments.size() == kernel.argument_bytes, "wrong arguments for", kernel.name);
  for (int i = 1; i < 31; ++i) {
    require(self->buffers[i].first || !(kernel.buffers >> i & 1), "a missing buffer in",
            kernel.name);
  }
  ++controls().launches;
  self->commands->work.push_back([=, &kernel, arguments = self->arguments, bound = self->buffers] {
    void* addresses[31] = {const_cast<std::byte*>(arguments.data())};
    for (int i = 1; i < 31; ++i) {
      const auto& [buffer, offset] = bound[i];
      if (!buffer || !(kernel.buffers >> i & 1)) continue;
      require(buffer->own || !msync(buffer->data, buffer->size, MS_ASYNC), "pages were unmapped");
      addresses[i] = buffer->data + offset;
    }
    dispatch(kernel, addresses, {groups.width, groups.height, groups.depth}, threads.width);
  });
}

void wait_until_completed(CommandBuffer* self, SEL) {
  require(self->status != CommandBuffer::kOpen, "a wait for what is not committed never ends");
  while (self->status == CommandBuffer::kCommitted) {
    auto& committed = self->queue->committed;
    const std::shared_ptr<CommandBuffer> next = committed.front();
    committed.erase(committed.begin());
    next->error_code = controls().error_code.exchange(0);
    for (const auto& step : std::exchange(next->work, {})) {
      if (!next->error_code) step();
    }
    next->status = next->error_code ? CommandBuffer::kFailed : CommandBuffer::kCompleted;
  }
}

using Method = void (*)();

template <class Function>
Method method(Function function) {
  return reinterpret_cast<Method>(+function);
}

// clang-format off
const auto& methods = *new std::map<std::string_view, Method>{
  {"alloc", method([](const char* name, SEL) -> Object* {
    if (std::string_view(name) == kPoolClass) return new AutoreleasePool;
    require(std::string_view(name) == kOptionsClass, "no such class:", name);
    return new CompileOptions;
  })},
  {"init", method([](Object* self, SEL) { return self; })},
  {"retain", method([](Object* self, SEL) { return ++self->references, self; })},
  {"release", method([](Object* self, SEL) { self->release(); })},
  {"stringWithCString:encoding:", method([](void*, SEL, const char* text, size_t) {
    return autoreleased(new String(text));
  })},
  {"UTF8String", method([](String* self, SEL) { return self->text.c_str(); })},
  {"code", method([](Error* self, SEL) { return self->code; })},
  {"localizedDescription", method([](Error* self, SEL) {
    return autoreleased(new String(self->description));
  })},

  {"name", method([](Device*, SEL) { return autoreleased(new String("kvx's test emulator")); })},
  {"hasUnifiedMemory", method([](Device*, SEL) { return true; })},
  {"maxBufferLength", method([](Device*, SEL) { return controls().max_buffer_bytes.load(); })},
  {"recommendedMaxWorkingSetSize", method([](Device*, SEL) { return 16L << 30; })},
  {"newBufferWithLength:options:", method([](Device*, SEL, size_t size, size_t options) {
    Buffer* const buffer = make_buffer(size, options);
    buffer->own = std::make_unique<GuardedMemory>(size);
    buffer->data = buffer->own->data();
    return buffer;
  })},
  {"newBufferWithBytesNoCopy:length:options:deallocator:",
   method([](Device*, SEL, std::byte* pages, size_t size, size_t options, void*) -> Buffer* {
    if ((reinterpret_cast<size_t>(pages) | size) % getpagesize() != 0) return nullptr;
    Buffer* const buffer = make_buffer(size, options);
    buffer->data = pages;
    ++controls().wrapped_buffers;
    return buffer;
  })},
  {"length", method([](Buffer* self, SEL) { return self->size; })},
  {"storageMode", method([](Buffer* self, SEL) { return self->is_private ? 2L : 0L; })},
  {"contents", method([](Buffer* self, SEL) {
    require(!self->is_private, "a private buffer has no contents");
    return self->data;
  })},

  {"setFastMathEnabled:", method([](CompileOptions* self, SEL, bool on) { self->fast_math = on; })},
  {"setMathMode:", method([](CompileOptions* self, SEL, long mode) { self->fast_math = mode; })},
  {"setMathFloatingPointFunctions:", method([](CompileOptions*, SEL, long) {})},
  {"setLanguageVersion:", method([](CompileOptions*, SEL, size_t) {})},
  {"newLibraryWithSource:options:error:",
   method([](Device*, SEL, String* source, CompileOptions* options, Error** error) -> Code* {
    require(options && !options->fast_math, "fast math keeps neither infinities nor NaN");
    std::string errors;
    if (const Kernel* kernels = compile(source->text.c_str(), errors)) return new Code(kernels);
    *error = autoreleased(new Error(3, errors));
    return nullptr;
  })},
  {"newFunctionWithName:", method([](Code* self, SEL, String* name) -> Code* {
    for (const Kernel* kernel = self->kernel; kernel->name; ++kernel) {
      if (kernel->name == name->text) return new Code(kernel);
    }
    return nullptr;
  })},
  {"newComputePipelineStateWithFunction:error:", method([](Device*, SEL, Code* function, Error**) {
    return new Code(function->kernel);
  })},
  {"threadExecutionWidth", method([](Code*, SEL) { return 32L; })},
  {"maxTotalThreadsPerThreadgroup", method([](Code*, SEL) { return 384L; })},

  {"newCommandQueue", method([](Device* self, SEL) { return new Queue(self); })},
  {"device", method([](Queue* self, SEL) { return self->device; })},
  {"commandBuffer", method([](Queue* self, SEL) {
    auto* const buffer = autoreleased(new CommandBuffer);
    buffer->queue = self;
    ++controls().command_buffers;
    return buffer;
  })},
  {"commit", method([](CommandBuffer* self, SEL) {
    require(self->status == CommandBuffer::kOpen && !self->encoding, "a commit comes too early");
    self->status = CommandBuffer::kCommitted;
    self->queue->committed.push_back(retained(self));
  })},
  {"waitUntilCompleted", method(wait_until_completed)},
  {"status", method([](CommandBuffer* self, SEL) { return self->status; })},
  {"error", method([](CommandBuffer* self, SEL) {
    return self->error_code ? autoreleased(new Error(self->error_code, "emulated fault")) : nullptr;
  })},

  {"computeCommandEncoder", method(start_encoding)},
  {"blitCommandEncoder", method(start_encoding)},
  {"endEncoding", method([](Encoder* self, SEL) {
    require(self->commands, "an encoder ends twice");
    std::exchange(self->commands, nullptr)->encoding = false;
  })},
  {"setComputePipelineState:", method([](Encoder* self, SEL, Code* pipeline) {
    self->kernel = pipeline->kernel;
    self->buffers = {};  // so that a stale one cannot hide a missing one
  })},
  {"setBytes:length:atIndex:", method([](Encoder* self, SEL, std::byte* at, size_t size, size_t i) {
    require(size < 4096 && i == 0, "setBytes takes under 4 KB, here as buffer 0");
    self->arguments.assign(at, at + size);
  })},
  {"setBuffer:offset:atIndex:", method([](Encoder* self, SEL, Buffer* buffer, size_t at, size_t i) {
    self->buffers.at(i) = {retained(buffer), at};
    require(at % 16 == 0 && at < buffer->size, "an offset is unaligned, or past its buffer");
  })},
  {"dispatchThreadgroups:threadsPerThreadgroup:", method(encode_launch)},
  {"copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:",
   method([](Encoder* self, SEL, Buffer* from, size_t start, Buffer* to, size_t at, size_t size) {
    require(start + size <= from->size && at + size <= to->size && (start | at) % 4 == 0,
            "a blit is unaligned, or passes the end of a buffer");
    self->commands->work.push_back([=, source = retained(from), target = retained(to)] {
      std::memcpy(target->data + at, source->data + start, size);
    });
  })},
};
// clang-format on

}  // namespace

Controls& controls() {
  static Controls instance;
  return instance;
}

}  // namespace emulator

extern "C" {

// A selector is its name, and so is a class.
SEL sel_registerName(const char* name) { return reinterpret_cast<SEL>(name); }
void* objc_lookUpClass(const char* name) { return const_cast<char*>(name); }
void* objc_getProtocol(const char*) { return nullptr; }

void (*emulated_method(const void* receiver, SEL selector))() {
  const char* const name = reinterpret_cast<const char*>(selector);
  const auto found = emulator::methods.find(name);
  emulator::require(found != emulator::methods.end(), "no such method:", name);
  emulator::require(receiver, "a message to nil:", name);
  return found->second;
}

// metal-cpp refers to these in functions that kvx does not call.
void* _NSConcreteStackBlock[32];
void _Block_object_assign(void*, const void*, int) { std::abort(); }
void _Block_object_dispose(const void*, int) { std::abort(); }

void* MTLCreateSystemDefaultDevice() {
  static auto* const device = new emulator::Device;
  return ++device->references, device;
}

[[gnu::visibility("default")]] void* kvx_emulator_controls() { return &emulator::controls(); }
[[gnu::visibility("default")]] void kvx_emulator_make_private(emulator::Buffer* buffer) {
  buffer->is_private = true;
}
}
