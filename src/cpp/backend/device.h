// A GPU whose memory the host cannot address, and whose work is ordered by streams.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>

#include "backend/manager.h"
#include "kvx/ops.h"

namespace kvx {

// A point in a stream.
class Mark {
 public:
  virtual ~Mark() = default;
  virtual bool is_reached() const = 0;
  virtual void wait() const = 0;
};

// The tensors of ops::accept_drafts, once their shapes are checked.
struct DraftJob {
  std::span<const Tensor> pools;  // token-major
  const Tensor &offsets, &indices, &lengths;
  const ops::DraftOptions& options;
  int64_t sequences;
};

// Tables that only the device can read. The job's segments have the greatest lengths allowed.
struct DeviceTables {
  const Tensor &block_table, &lengths;
  int64_t pool_blocks;
};

// Any thread may call it. Work goes to that thread's current stream.
class StreamedDevice {
 public:
  virtual ~StreamedDevice() = default;

  virtual std::string name() const = 0;
  virtual std::unique_ptr<KVCacheManager> make_manager() = 0;

  // Null while the stream is being captured. `follow` then does nothing either.
  virtual std::shared_ptr<const Mark> mark() = 0;
  virtual void follow(const Mark& mark) = 0;
  // Such a mark that can be waited for without the driver, whose locks another thread may hold
  // while it waits for the stream. It cannot be followed.
  virtual std::shared_ptr<const Mark> signal() = 0;
  // A counter at 0 that lasts for good. After `hold`, later work waits until it has reached
  // `value`.
  virtual std::atomic<uint32_t>& make_counter() = 0;
  virtual void hold(const std::atomic<uint32_t>& counter, uint32_t value) = 0;
  virtual void synchronize() = 0;
  // Says that work which kvx does not see will use the tensor on the current stream, or on any.
  virtual void lend(const Tensor& tensor, bool to_any_stream) = 0;

  virtual Tensor allocate(const Tensor& like) = 0;
  // A row-major copy of a tensor on the host or on this device.
  virtual Tensor copy_here(const Tensor& tensor) = 0;
  // It waits, and so also reports bad indices.
  virtual Tensor copy_to_host(const Tensor& tensor) = 0;
  virtual void fill(const Tensor& row_major, uint8_t byte) = 0;
  // Reads aligned bytes and does nothing with them, to measure the bandwidth.
  virtual void read_all(const Tensor& row_major) = 0;
  // These two use no stream of the caller's, and are done when they return.
  virtual void read_bytes(void* to, const void* from, int64_t bytes) = 0;
  virtual void write_bytes(void* to, const void* from, int64_t bytes) = 0;

  // kvx::ops. Pools are on the device, and all else may also be on the host. The kernels check the
  // indices, against `slots` where that is given.
  virtual void store_rows(std::span<const Tensor, 2> rows, std::span<const Tensor, 2> pools,
                          const Tensor& targets, int64_t slots) = 0;
  virtual void copy_rows(std::span<const Tensor> pools, const Tensor& dst, const Tensor& src,
                         int64_t slots) = 0;
  virtual void accept_drafts(const DraftJob& job) = 0;
  virtual void attend(const AttendJob& job, const DeviceTables* tables) = 0;
  virtual void merge(const MergeJob& job) = 0;
  virtual void rotate(const Tensor& row_major) = 0;
};

inline bool is_streamed(DLDevice device) { return device.device_type == kDLCUDA; }
// Throws DeviceError if it is not available.
StreamedDevice& streamed(DLDevice device);

}  // namespace kvx
