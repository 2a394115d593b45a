// The two kinds of Mark on a CUDA stream.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/device.h"
#include "cuda/driver.h"

namespace kvx::cuda {

struct Gpu;

// The driver's events that no Event is using. They are reused and never destroyed, so that dropping
// an Event does not call the driver.
struct Events {
  std::mutex mutex;
  std::vector<CUevent> idle;  // has room for all, so that dropping an Event cannot fail
  size_t made = 0;
};

// A mark that the host or another stream can wait for. It counts as reached until it is recorded.
class Event final : public Mark {
 public:
  // The constructor, `record` and `hold_back` need the GPU's context.
  explicit Event(Gpu& gpu);
  void record(CUstream stream);
  // Marks the work of every stream. Returns false if the driver is too old. Like a wait for the
  // whole GPU, it fails while another thread captures a graph, and ends that capture.
  bool try_to_record_all_streams();
  // Makes the stream's later work wait for the event.
  void hold_back(CUstream stream) const;

  ~Event() override;
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  bool is_reached() const override;
  void wait() const override;

 private:
  Gpu& gpu_;
  CUevent handle_ = nullptr;
  bool is_recorded_ = false;
};

// A mark that the host waits for without calling the driver. The driver sets it from a thread of
// its own, also if the GPU fails.
class Signal final : public Mark {
 public:
  // Marks the stream's work so far. This needs the GPU's context.
  static std::shared_ptr<const Signal> after(CUstream stream);

  bool is_reached() const override { return result_ != CUDA_ERROR_NOT_READY; }
  void wait() const override;

 private:
  std::atomic<CUresult> result_ = CUDA_ERROR_NOT_READY;
};

}  // namespace kvx::cuda
