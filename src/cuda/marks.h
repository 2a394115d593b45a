#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/device.h"
#include "cuda/driver.h"

namespace kvx::cuda {

struct Gpu;

// A GPU's unused events. They are never destroyed, so dropping one calls no driver.
struct Events {
  std::mutex mutex;
  std::vector<CUevent> idle;  // with room for all
  size_t made = 0;
};

// Until it is recorded, it counts as reached.
class Event final : public Mark {
 public:
  // These three need the GPU's context.
  explicit Event(Gpu& gpu);
  void record(CUstream stream);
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

// A mark that the driver sets from a thread of its own, also if the GPU fails.
class Signal final : public Mark {
 public:
  // It needs the GPU's context.
  static std::shared_ptr<const Signal> after(CUstream stream);

  bool is_reached() const override { return result_ != CUDA_ERROR_NOT_READY; }
  void wait() const override;

 private:
  std::atomic<CUresult> result_ = CUDA_ERROR_NOT_READY;
};

}  // namespace kvx::cuda
