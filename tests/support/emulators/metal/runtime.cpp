// The Objective-C runtime, and the ways in that the tests have.
#include <objc/message.h>

#include <cstring>

#include "objects.h"

// Looks the method up with all argument registers saved, and jumps to it.
asm(R"(.pushsection .text
.hidden objc_msgSend
.globl objc_msgSend
objc_msgSend:
  push %rdi; push %rsi; push %rdx; push %rcx; push %r8; push %r9; push %rax
  call kvx_emulator_method@PLT
  mov %rax, %r11
  pop %rax; pop %r9; pop %r8; pop %rcx; pop %rdx; pop %rsi; pop %rdi
  jmp *%r11
.popsection)");

namespace emulator {

Controls& controls() {
  static Controls instance;
  return instance;
}

Block::Block(const void* on_stack) {
  const auto* const source = static_cast<const Layout*>(on_stack);
  copy_ = static_cast<Layout*>(std::malloc(source->descriptor->size));
  std::memcpy(copy_, source, source->descriptor->size);
  if (source->has_helpers()) source->descriptor->copy(copy_, source);
}

Block::~Block() {
  if (copy_->has_helpers()) copy_->descriptor->dispose(copy_);
  std::free(copy_);
}

}  // namespace emulator

extern "C" {

// A selector is its name, and so is a class.
SEL sel_registerName(const char* name) { return reinterpret_cast<SEL>(name); }
void* objc_lookUpClass(const char* name) { return const_cast<char*>(name); }

void* objc_autoreleasePoolPush() { return new emulator::AutoreleasePool; }
void objc_autoreleasePoolPop(void* pool) { static_cast<emulator::Object*>(pool)->release(); }

void* _NSConcreteStackBlock[32];

#pragma GCC visibility push(default)

void* MTLCreateSystemDefaultDevice() {
  static auto* const device = new emulator::Device;
  return ++device->references, device;
}

emulator::Method kvx_emulator_method(const void* receiver, const char* selector) {
  const emulator::Method method = emulator::find_method(selector);
  emulator::require(method, "no such method:", selector);
  emulator::require(receiver, "a message to nil:", selector);
  return method;
}

void* kvx_emulator_controls() { return &emulator::controls(); }

void kvx_emulator_make_private(emulator::Buffer* buffer) { buffer->is_private = true; }

void kvx_emulator_make_untracked(emulator::Buffer* buffer) { buffer->is_untracked = true; }

void* kvx_emulator_wrap(emulator::CommandBuffer* commands) {
  auto* const wrapper = new emulator::CommandBufferWrapper;
  wrapper->root = emulator::retained(commands);
  return wrapper;
}

#pragma GCC visibility pop
}
