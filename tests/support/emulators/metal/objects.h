// The Objective-C objects that the back end and its hosts talk to.
#pragma once

#include <atomic>
#include <deque>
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
  std::atomic<long> buffers = 0;       // that were made or wrapped
  std::atomic<long> buffer_bytes = 0;  // of those that are alive
  std::atomic<long> pipelines = 0;
  std::atomic<long> waits = 0;
  std::atomic<long> barriers = 0;
  std::atomic<long> ignored_barrier = -1;   // the one that comes when `barriers` has this value
  std::atomic<long> most_threadgroups = 0;  // of a launch whose threadgroups share memory
  std::atomic<long> skips_kernels = 0;      // for jobs that are too large to emulate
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

// A copy of one of Clang's blocks, as _Block_copy makes it.
class Block {
 public:
  explicit Block(const void* on_stack);
  Block(const Block&) = delete;
  ~Block();

  template <class... Arguments>
  void call(Arguments... arguments) const {
    reinterpret_cast<void (*)(Layout*, Arguments...)>(copy_->invoke)(copy_, arguments...);
  }

 private:
  struct Layout;
  struct Descriptor {
    unsigned long reserved, size;
    void (*copy)(Layout* to, const Layout* from);
    void (*dispose)(Layout*);
  };
  struct Layout {
    void* isa;
    int flags, reserved;
    void (*invoke)();
    const Descriptor* descriptor;

    bool has_helpers() const { return flags & 1 << 25; }
  };

  Layout* copy_;
};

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

// Each is a bool, and the bits stand for the indices.
struct ConstantValues : Object {
  unsigned given = 0;
  unsigned values = 0;
};

// A library stands for all its kernels, and a function or a pipeline for one.
struct Code : Object {
  explicit Code(const Kernel* first, unsigned values = 0) : kernel(first), constants(values) {}
  const Kernel* kernel;
  unsigned constants;
};

// Stands for an encoder until its work has run.
struct Claim {
  const Object* written = nullptr;  // what it has declared with useResource
};

struct Buffer : Object {
  explicit Buffer(size_t bytes) : size(bytes) {
    ++controls().buffers;
    controls().buffer_bytes += size;
  }
  ~Buffer() override {
    controls().buffer_bytes -= size;
    if (deallocator) deallocator->call(data, size);
  }

  std::unique_ptr<GuardedMemory> own;
  std::unique_ptr<Block> deallocator;
  std::byte* data = nullptr;
  const size_t size;
  bool is_private = false;
  // Metal orders no encoders by such a buffer. This notes the last one that is still to use it.
  bool is_untracked = false;
  std::weak_ptr<const Claim> claim;
  const std::shared_ptr<char> life = std::make_shared<char>();
};

// A command buffer's use of a buffer, which may not keep it alive.
struct BufferUse {
  Buffer* buffer = nullptr;
  size_t offset = 0;
  std::weak_ptr<char> life = {};
  std::shared_ptr<Buffer> reference = {};

  std::byte* address() const;
};

struct CommandBuffer;

struct Queue : Object {
  explicit Queue(Device* own) : device(own) {}
  Device* const device;
  std::deque<std::shared_ptr<CommandBuffer>> committed;  // and not yet run
};

struct CommandBuffer : Object {
  enum Status : unsigned long { kOpen = 0, kCommitted = 2, kCompleted = 4, kFailed = 5 };

  BufferUse use(Buffer* buffer, size_t offset) const;
  void commit();
  void wait_until_completed();

  std::shared_ptr<Queue> queue;
  bool retains = true;
  // The groups run in order. Nothing orders the work within one, which runs backwards.
  std::vector<std::vector<std::function<void()>>> groups;
  std::vector<std::unique_ptr<Block>> handlers;
  bool encoding = false;
  std::atomic<Status> status = kOpen;
  long error_code = 0;
};

// An MPSCommandBuffer, as torch lends it. Only its root can be asked how far it has come.
struct CommandBufferWrapper : Object {
  std::shared_ptr<CommandBuffer> root;
};

struct Encoder : Object {
  ~Encoder() override { require(!commands, "an encoder is released before endEncoding"); }

  void add(std::function<void()> work);
  void add_launch(std::array<size_t, 3> threadgroups, size_t threads);
  void add_barrier();

  CommandBuffer* commands = nullptr;
  bool is_concurrent = false;
  const std::shared_ptr<Claim> claim = std::make_shared<Claim>();
  const Kernel* kernel = nullptr;
  unsigned constants = 0;
  std::vector<std::byte> arguments;
  std::array<BufferUse, 31> buffers;
};

using Method = void (*)();
// Returns null for a selector that is not emulated.
Method find_method(const char* name);

}  // namespace emulator
