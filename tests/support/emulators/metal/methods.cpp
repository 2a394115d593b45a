// Each method of Metal's that kvx or a test's host calls.
#include <objc/message.h>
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

Buffer* make_buffer(size_t size, size_t options) {
  require(options == 0, "only shared buffers are emulated");
  require(size > 0 && std::cmp_less_equal(size, controls().max_buffer_bytes.load()),
          "a buffer is empty, or longer than maxBufferLength");
  return new Buffer(size);
}

template <class Type>
Type* as(Object* self) {
  auto* const typed = dynamic_cast<Type*>(self);
  require(typed, "a message goes to an object of another class");
  return typed;
}

Encoder* start_encoding(Object* self, bool is_concurrent) {
  auto* const wrapper = dynamic_cast<CommandBufferWrapper*>(self);
  CommandBuffer* const commands = wrapper ? wrapper->root.get() : as<CommandBuffer>(self);
  require(commands->status == CommandBuffer::kOpen && !std::exchange(commands->encoding, true),
          "a command buffer is committed, or has an open encoder");
  auto* const encoder = autoreleased(new Encoder);
  encoder->commands = commands;
  encoder->is_concurrent = is_concurrent;
  commands->groups.emplace_back();
  return encoder;
}

CommandBuffer* make_command_buffer(Queue* queue, bool retains) {
  auto* const commands = autoreleased(new CommandBuffer);
  commands->queue = retained(queue);
  commands->retains = retains;
  ++controls().command_buffers;
  return commands;
}

Code* find_function(Code* library, String* name, const ConstantValues& constants) {
  for (const Kernel* kernel = library->kernel; kernel->name; ++kernel) {
    if (kernel->name != name->text) continue;
    require(!(kernel->constants & ~constants.given), "a function constant is not set for",
            kernel->name);
    return new Code(kernel, constants.values);
  }
  return nullptr;
}

template <class Function>
Method method(Function function) {
  return reinterpret_cast<Method>(+function);
}

// clang-format off
const auto& methods = *new std::map<std::string_view, Method>{
  {"alloc", method([](const char* name, SEL) -> Object* {
    if (std::string_view(name) == "NSAutoreleasePool") return new AutoreleasePool;
    if (std::string_view(name) == "MTLFunctionConstantValues") return new ConstantValues;
    require(std::string_view(name) == "MTLCompileOptions", "no such class:", name);
    return new CompileOptions;
  })},
  {"init", method([](Object* self, SEL) { return self; })},
  {"retain", method([](Object* self, SEL) { return ++self->references, self; })},
  {"release", method([](Object* self, SEL) { self->release(); })},
  {"retainCount", method([](Object* self, SEL) { return long{self->references}; })},
  {"respondsToSelector:", method([](Object* self, SEL, const char* name) {
    if (std::string_view(name) != "rootCommandBuffer") return find_method(name) != nullptr;
    return dynamic_cast<CommandBufferWrapper*>(self) != nullptr;
  })},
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
   method([](Device*, SEL, std::byte* pages, size_t size, size_t options, void* block) -> Buffer* {
    if ((reinterpret_cast<size_t>(pages) | size) % getpagesize() != 0) return nullptr;
    Buffer* const buffer = make_buffer(size, options);
    buffer->data = pages;
    if (block) buffer->deallocator = std::make_unique<Block>(block);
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
  {"setConstantValue:type:atIndex:",
   method([](ConstantValues* self, SEL, const bool* value, size_t type, size_t index) {
    require(type == 53 && index < 32, "only 32 function constants of type bool are emulated");
    self->given |= 1u << index;
    self->values = (self->values & ~(1u << index)) | unsigned{*value} << index;
  })},
  {"newFunctionWithName:constantValues:error:",
   method([](Code* self, SEL, String* name, ConstantValues* constants, Error**) {
    return find_function(self, name, *constants);
  })},
  {"newComputePipelineStateWithFunction:error:", method([](Device*, SEL, Code* function, Error**) {
    ++controls().pipelines;
    return new Code(function->kernel, function->constants);
  })},
  {"threadExecutionWidth", method([](Code*, SEL) { return 32L; })},
  {"maxTotalThreadsPerThreadgroup", method([](Code*, SEL) { return 384L; })},

  {"newCommandQueue", method([](Device* self, SEL) { return new Queue(self); })},
  {"newCommandQueueWithMaxCommandBufferCount:", method([](Device* self, SEL, size_t) {
    return new Queue(self);
  })},
  {"device", method([](Object* self, SEL) {
    auto* const commands = dynamic_cast<CommandBuffer*>(self);
    return (commands ? commands->queue.get() : as<Queue>(self))->device;
  })},
  {"commandBuffer", method([](Queue* self, SEL) { return make_command_buffer(self, true); })},
  {"commandBufferWithUnretainedReferences", method([](Queue* self, SEL) {
    return make_command_buffer(self, false);
  })},
  {"rootCommandBuffer", method([](CommandBufferWrapper* self, SEL) { return self->root.get(); })},
  {"commandQueue", method([](Object* self, SEL) { return as<CommandBuffer>(self)->queue.get(); })},
  {"addCompletedHandler:", method([](Object* self, SEL, void* block) {
    CommandBuffer* const commands = as<CommandBuffer>(self);
    require(commands->status == CommandBuffer::kOpen, "a handler is added after the commit");
    commands->handlers.push_back(std::make_unique<Block>(block));
  })},
  {"commit", method([](Object* self, SEL) { as<CommandBuffer>(self)->commit(); })},
  {"waitUntilCompleted", method([](Object* self, SEL) {
    as<CommandBuffer>(self)->wait_until_completed();
  })},
  {"status", method([](Object* self, SEL) { return as<CommandBuffer>(self)->status.load(); })},
  {"error", method([](CommandBuffer* self, SEL) {
    return self->error_code ? autoreleased(new Error(self->error_code, "emulated fault")) : nullptr;
  })},

  {"computeCommandEncoderWithDispatchType:", method([](Object* self, SEL, size_t type) {
    return start_encoding(self, type == 1);
  })},
  {"blitCommandEncoder", method([](Object* self, SEL) { return start_encoding(self, false); })},
  {"endEncoding", method([](Encoder* self, SEL) {
    require(self->commands, "an encoder ends twice");
    std::exchange(self->commands, nullptr)->encoding = false;
  })},
  {"setComputePipelineState:", method([](Encoder* self, SEL, Code* pipeline) {
    self->kernel = pipeline->kernel;
    self->constants = pipeline->constants;
    self->buffers = {};  // so that a stale one cannot hide a missing one
  })},
  {"setBytes:length:atIndex:", method([](Encoder* self, SEL, std::byte* at, size_t size, size_t i) {
    require(size < 4096 && i == 0, "setBytes takes under 4 KB, here as buffer 0");
    self->arguments.assign(at, at + size);
  })},
  {"setBuffer:offset:atIndex:", method([](Encoder* self, SEL, Buffer* buffer, size_t at, size_t i) {
    self->buffers.at(i) = self->commands->use(buffer, at);
    require(at % 16 == 0 && at < buffer->size, "an offset is unaligned, or past its buffer");
  })},
  {"dispatchThreadgroups:threadsPerThreadgroup:", method([](Encoder* self, SEL, Size grid, Size threads) {
    require(threads.height * threads.depth == 1, "only threads in a row are emulated");
    self->add_launch({grid.width, grid.height, grid.depth}, threads.width);
  })},
  {"useResource:usage:", method([](Encoder* self, SEL, Buffer* buffer, size_t usage) {
    require(usage == 2 && !buffer->is_untracked, "only a write to a tracked buffer is emulated");
    self->claim->written = buffer;
  })},
  {"memoryBarrierWithScope:", method([](Encoder* self, SEL, size_t scope) {
    require(scope == 1, "a barrier is not for buffers");
    self->add_barrier();
  })},
  {"copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:",
   method([](Encoder* self, SEL, Buffer* from, size_t start, Buffer* to, size_t at, size_t size) {
    require(start + size <= from->size && at + size <= to->size && (start | at) % 4 == 0,
            "a blit is unaligned, or passes the end of a buffer");
    self->add([size, source = self->commands->use(from, start), target = self->commands->use(to, at)] {
      std::memcpy(target.address(), source.address(), size);
    });
  })},
};
// clang-format on

}  // namespace

Method find_method(const char* name) {
  const auto found = methods.find(name);
  return found == methods.end() ? nullptr : found->second;
}

}  // namespace emulator
