// Launches, and their way into a command buffer: kvx's own, or one that a host lends.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "backend/device.h"
#include "backend/no_wait.h"
#include "metal/gpu.h"

namespace kvx::metal {

// A place in a buffer, as a kernel gets it.
struct Binding {
  Object buffer;
  int64_t offset = 0;
  bool is_written = false;

  Binding written(bool is = true) const { return {buffer, offset, is}; }
};

// It holds all that the kernel uses, until that has run.
struct Launch {
  void* pipeline;
  std::vector<std::byte> arguments;  // buffer 0; under 4 KB
  std::vector<Binding> buffers;      // from buffer 1 on
  std::array<int64_t, 3> threadgroups;
  int threads;
  double products = 0;  // about how many multiplications, if they are many
  bool stores_tokens = false;
};

template <class Arguments>
std::vector<std::byte> bytes_of(const Arguments& arguments) {
  static_assert(sizeof(Arguments) < 4096);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(&arguments, 1));
  return {bytes.begin(), bytes.end()};
}

// A command buffer that has launches of kvx's.
class Submission final : public Mark {
 public:
  // `host` is null for a command buffer of kvx's own.
  Submission(void* command_buffer, const CommandHost* host);

  void* command_buffer() const { return command_buffer_.get(); }
  void* queue() const { return queue_.get(); }
  bool is_committed() const;
  bool is_left_to_another_thread() const;
  // Has the host commit it. Throws DeviceError if kvx cannot make it.
  void commit() const;

  // Whether it has run, or failed.
  bool is_reached() const override;
  // Commits it, and throws DeviceError if it fails.
  void wait() const override;

 private:
  const Object command_buffer_;
  const Object queue_;
  void (*const commit_)();
  const std::thread::id committer_;  // the thread that commits unasked, if any
};

// The queue of all caches that were not given one.
Object shared_queue();
// Throws unless it is a queue of the GPU.
Object checked_queue(void* queue);
// Throws unless kvx can encode into it. Returns its queue.
void* queue_of_open(void* command_buffer);

// These encode the launches in order, and keep them until the command buffer has run. The first
// puts barriers at both ends, as it does not know what else the host's encoder has.
void encode(std::vector<Launch> launches, const OpenCommands& commands);
std::shared_ptr<const Submission> submit(std::vector<Launch> launches, const Object& queue);

// Waits for a copy out of a buffer that the host may be unable to address.
void copy_now(void* to, void* from, int64_t offset, int64_t bytes);

}  // namespace kvx::metal
