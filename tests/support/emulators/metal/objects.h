// The Objective-C objects that metal-cpp talks to.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "emulator.h"

namespace emulator {

// The tests read and set these through ctypes.
struct Controls {
  std::atomic<long> max_buffer_bytes = 8L << 30;
  std::atomic<long> error_code = 0;  // of the next command buffer to run
  std::atomic<long> live_objects = 0;
  std::atomic<long> wrapped_buffers = 0;
  std::atomic<long> command_buffers = 0;
  std::atomic<long> launches = 0;
};
Controls& controls();

struct Object {
  Object() { ++controls().live_objects; }
  virtual ~Object() { --controls().live_objects; }
  void release() {
    if (--references == 0) delete this;
  }

  std::atomic<int> references = 1;
};

template <class T>
std::shared_ptr<T> retained(T* object) {
  require(object, "an argument is nil");
  ++object->references;
  return {object, [](T* held) { held->release(); }};
}

struct AutoreleasePool : Object {
  static inline thread_local AutoreleasePool* innermost = nullptr;
  AutoreleasePool() : outer(std::exchange(innermost, this)) {}
  ~AutoreleasePool() override {
    require(std::exchange(innermost, outer) == this, "pools end out of order");
    for (Object* object : objects) object->release();
  }

  AutoreleasePool* outer;
  std::vector<Object*> objects;
};

template <class T>
T* autoreleased(T* object) {
  require(AutoreleasePool::innermost, "an object is autoreleased with no pool, and leaks");
  AutoreleasePool::innermost->objects.push_back(object);
  return object;
}

struct String : Object {
  explicit String(std::string characters) : text(std::move(characters)) {}
  std::string text;
};

struct Error : Object {
  Error(long number, std::string words) : code(number), description(std::move(words)) {}
  long code;
  std::string description;
};

struct Device : Object {};

struct CompileOptions : Object {
  bool fast_math = true;
};

// A library stands for all its kernels, and a function or a pipeline for one.
struct Code : Object {
  explicit Code(const Kernel* first) : kernel(first) {}
  const Kernel* kernel;
};

struct Buffer : Object {
  std::unique_ptr<GuardedMemory> own;
  std::byte* data = nullptr;
  size_t size = 0;
  bool is_private = false;
};

struct CommandBuffer;

struct Queue : Object {
  explicit Queue(Device* own) : device(own) {}
  Device* const device;
  std::vector<std::shared_ptr<CommandBuffer>> committed;  // and not yet run
};

struct CommandBuffer : Object {
  Queue* queue = nullptr;
  std::vector<std::function<void()>> work;
  bool encoding = false;
  enum Status : unsigned long {
    kOpen = 0,
    kCommitted = 2,
    kCompleted = 4,
    kFailed = 5
  } status = kOpen;
  long error_code = 0;
};

struct Encoder : Object {
  ~Encoder() override { require(!commands, "an encoder is released before endEncoding"); }

  CommandBuffer* commands = nullptr;
  const Kernel* kernel = nullptr;
  std::vector<std::byte> arguments;
  std::array<std::pair<std::shared_ptr<Buffer>, size_t>, 31> buffers;
};

}  // namespace emulator
