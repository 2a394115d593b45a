// All that kvx asks of Metal. gpu.cpp is the only file that calls it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/fork_safe_mutex.h"

namespace kvx::metal {

// One reference to an Objective-C object. get() is its handle.
using Object = std::shared_ptr<void>;

struct Gpu {
  Object device;
  std::string name;
  int64_t max_buffer_bytes;
  int64_t working_set_bytes;
  ForkDetector fork_detector = {};
};

// Returns null if there is no GPU that shares the host's memory. The rest of this file needs one.
const Gpu* find_gpu();

// Throws CacheFullError if the GPU cannot have so large a buffer.
void check_buffer_size(int64_t bytes);
// Returns a buffer that the host shares, or throws CacheFullError.
Object make_buffer(int64_t bytes);
// Like make_buffer, but over the host's own `pages`, which `owner` keeps mapped.
Object wrap_pages(std::byte* pages, int64_t bytes, std::shared_ptr<const void> owner);
// Returns the host's address of a buffer, or null for a private one.
std::byte* contents(void* buffer);
int64_t buffer_bytes(void* buffer);

// Both compilation steps throw DeviceError.
Object compile_library(const std::string& source);
Object make_pipeline(const Object& library, const char* kernel, int threads);

// A place in a buffer, as a kernel gets it.
struct Binding {
  void* buffer = nullptr;
  int64_t offset = 0;
};

struct Launch {
  void* pipeline;
  std::span<const std::byte> arguments;  // buffer 0; under 4 KB
  std::span<const Binding> buffers;      // from buffer 1 on
  std::array<int64_t, 3> threadgroups;
  int threads;
};

// A list of launches and copies that run in order. Nothing starts before `submit` or `wait`.
class Commands {
 public:
  Commands() = default;
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;
  ~Commands() { finish(); }

  // Commits to the host program's queue instead of a private one.
  void use_queue(void* queue);
  bool is_in_host_queue() const { return is_in_host_queue_; }
  // Gives the next wait a command buffer, so that it also waits for all that the queue had before.
  void ensure_command_buffer();

  void launch(const Launch& launch);
  void copy(void* to, Binding from, int64_t bytes);
  void submit() noexcept;
  // Throws DeviceError if any of the work since the last wait failed.
  void wait();

 private:
  void* open_command_buffer();
  void begin_encoding();
  void end_encoding() noexcept;
  void finish() noexcept;

  // Each list has a queue of its own by default, as a queue blocks at 64 open command buffers.
  Object queue_;
  Object encoder_;
  std::vector<Object> command_buffers_;
  bool last_is_open_ = false;  // whether the last command buffer is still to be committed
  bool is_in_host_queue_ = false;
};

}  // namespace kvx::metal
