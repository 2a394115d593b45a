// The contract between kvx and a back end. A back end provides a Backend row in devices.cpp, a
// Device, and the KVCacheManager that the Device makes. Streams and Operations are optional.
// Code above this contract asks a Device what it can do, and never which kind it is.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/manager.h"
#include "backend/no_wait.h"
#include "backend/operations.h"

namespace kvx {

// A point in a stream of work.
class Mark {
 public:
  virtual ~Mark() = default;
  virtual bool is_reached() const = 0;
  virtual void wait() const = 0;
};

// The ordering of a device whose calls return before their work has run. Each function acts on the
// calling thread's current stream (see current_stream.h).
class Streams {
 public:
  virtual ~Streams() = default;

  // Marks the work so far. The result is null while the stream is being captured into a graph.
  virtual std::shared_ptr<const Mark> mark() = 0;
  // Makes later work wait for a result of `mark`. It does nothing during a capture.
  virtual void wait_for_mark(const Mark& mark) = 0;
  // Like `mark`, but only the host can wait for the result. That wait takes none of the driver's
  // locks, which another thread may hold while it waits for the same stream.
  virtual std::shared_ptr<const Mark> mark_for_host() = 0;
  // Returns a counter that starts at 0, is never freed, and can be seen by the device.
  virtual std::atomic<uint32_t>& make_counter() = 0;
  // Makes later work wait until a result of `make_counter` has reached `value`.
  virtual void wait_for_counter(const std::atomic<uint32_t>& counter, uint32_t value) = 0;
  // Waits for all streams of the device, and reports any bad index that a kernel has met.
  virtual void synchronize() = 0;
  // Notes that work which kvx does not see will use the tensor, so that its memory is not reused
  // too early. That work is in the current stream, unless it may be `on_any_stream`.
  virtual void note_foreign_use(const Tensor& tensor, bool on_any_stream) = 0;
  // How many allocations have failed so far because the device had no memory left.
  virtual int64_t shortages() const = 0;
  // Reads a tensor's aligned bytes and drops them. Benchmarks time this to learn the bandwidth.
  virtual void read_all(const Tensor& row_major) = 0;
};

// One CPU or GPU. It lives as long as the process, and any thread may call it.
class Device {
 public:
  explicit Device(DLDevice id) : id_(id) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  DLDevice id() const { return id_; }
  // What the device's maker calls it.
  virtual std::string hardware_name() const = 0;
  // Makes what holds one cache's planes and runs its kernels.
  virtual std::unique_ptr<KVCacheManager> make_manager() = 0;

  // Whether the device computes in the host's own memory, as the GPUs of Apple's chips do.
  virtual bool shares_host_memory() const = 0;
  // Returns fresh row-major memory on this device, with the shape and dtype of `like`.
  virtual Tensor allocate(const Tensor& like) = 0;
  // Returns a writable, row-major copy on this device of a tensor that is here or on the host.
  virtual Tensor copy_here(const Tensor& tensor) = 0;
  // Returns the same memory as a host tensor, or nothing if the host cannot address it.
  virtual std::optional<Tensor> host_view(const Tensor& tensor) = 0;
  // Waits for a host copy of a tensor that has no host view. The copy is read-only or row-major.
  virtual Tensor download(const Tensor& tensor) = 0;

  // The defaults of these three suit a device that shares the host's memory. All three are done
  // when they return. The last two take addresses in planes, and use no stream of the caller's.
  virtual void fill(const Tensor& row_major, uint8_t byte);
  virtual void read_bytes(void* to_host, const void* from_device, int64_t bytes);
  virtual void write_bytes(void* to_device, const void* from_host, int64_t bytes);

  // Whether its kernels obey StoppableKernels. Its planes and tensors are then all on the host.
  virtual bool can_stop_kernels() const { return false; }
  // Null for a device whose calls have delivered their results when they return.
  virtual Streams* streams() { return nullptr; }
  // Checks and retains a host's command buffer, and its encoder unless that is null. Only a device
  // that obeys NoWait takes them.
  virtual std::shared_ptr<const CommandHost> borrow_commands(void* /*command_buffer*/,
                                                             void* /*encoder*/) {
    return nullptr;
  }
  // Null for a device that leaves kvx::ops to the host.
  virtual Operations* operations() { return nullptr; }

 private:
  const DLDevice id_;
};

// The CPU, which every build has. The other back ends hand it the work that they leave to the host.
class HostDevice : public Device {
 public:
  HostDevice() : Device({kDLCPU, 0}) {}

  // These convert `count` consecutive values between float32 and float32, float16 or bfloat16.
  // Narrowing rounds and saturates as storing a token does.
  virtual void widen(float* to, const std::byte* from, DType dtype, int64_t count) = 0;
  virtual void narrow(std::byte* to, DType dtype, const float* from, int64_t count) = 0;

  // The rows are in the host's memory.
  virtual void move_centred(const CentredMoveJob& job) noexcept = 0;

  // The instruction sets that this CPU can run, fastest first, and the one that new caches use.
  virtual std::vector<std::string_view> instruction_sets() const = 0;
  virtual std::string_view instruction_set() const = 0;
};

// One kind of device. A back end that a build leaves out has a stub of the three functions.
struct Backend {
  DLDeviceType type;
  std::string_view name;   // as users write it
  std::string_view alias;  // another name that they may write, or empty
  bool is_numbered;        // whether a machine can have several, as in "cuda:1"

  // Counts the devices, usable or not.
  int (*count_devices)();
  // Says why a device cannot be used here, or returns an empty string. It opens no device.
  std::string (*why_unusable)(int index);
  // Returns a usable device.
  Device& (*open_device)(int index);
};

// devices.cpp, the only file that knows the back ends, defines these two.
std::span<const Backend> backends();
HostDevice& host_device();

}  // namespace kvx
