// Asking a device whose calls wait for their results not to. Only Metal is such a device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace kvx {

class Mark;

// The system ends a command buffer that keeps the GPU for seconds. This many multiplications take a
// phone well under one.
inline constexpr double kMostProducts = 1e11;

// A concurrent compute encoder. A framework that wraps its own implements this.
class Encoder {
 public:
  virtual void set_pipeline(void* pipeline) = 0;
  virtual void set_bytes(std::span<const std::byte> bytes, int index) = 0;
  virtual void set_buffer(void* buffer, int64_t offset, int index) = 0;
  virtual void dispatch(std::array<int64_t, 3> threadgroups, int threads) = 0;
  virtual void barrier() = 0;

 protected:
  ~Encoder() = default;
};

// A command buffer that is not committed yet. Without either kind of encoder, kvx opens its own.
struct OpenCommands {
  void* command_buffer = nullptr;
  void* encoder = nullptr;
  Encoder* wrapped_encoder = nullptr;
};

// The program whose command buffers a call's launches go to.
struct CommandHost {
  // Calls its argument, during which kvx may encode.
  std::function<void(const std::function<void(const OpenCommands&)>&)> lend;
  // Commits what kvx has encoded. Without it, a call that must wait fails.
  void (*commit)() = nullptr;
  // Whether the lending thread commits soon by itself, so that another may wait for that.
  bool commits_unasked = false;
};

// One call's request to return as soon as its work is on its way.
struct NoWait {
  const CommandHost* host = nullptr;      // null for the cache's own queue
  std::shared_ptr<const Mark> done = {};  // The device sets it, unless the call had no work for it.
};

// While it lives, this thread's calls follow `request`. With null, they wait.
class ScopedNoWait {
 public:
  explicit ScopedNoWait(NoWait* request);
  ~ScopedNoWait();
  ScopedNoWait(const ScopedNoWait&) = delete;
  ScopedNoWait& operator=(const ScopedNoWait&) = delete;

 private:
  NoWait* const outer_;
};

NoWait* current_no_wait();

}  // namespace kvx
