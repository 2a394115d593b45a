#pragma once

#include <mutex>
#include <span>

#include "backend/device.h"
#include "cuda/gpu.h"

namespace kvx::cuda {

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(Gpu& gpu) : gpu_(gpu) {}

  std::shared_ptr<const Mark> mark() override;
  void wait_for_mark(const Mark& mark) override;
  std::shared_ptr<const Mark> mark_for_host() override;
  std::atomic<uint32_t>& make_counter() override;
  void wait_for_counter(const std::atomic<uint32_t>& counter, uint32_t value) override;
  void synchronize() override;
  void note_foreign_use(const Tensor& tensor, bool on_any_stream) override;
  int64_t shortages() const override { return gpu_.allocator.shortages(); }
  void read_all(const Tensor& row_major) override;

 private:
  Gpu& gpu_;
  std::mutex counters_mutex_;
  std::span<uint32_t> unused_counters_;
};

}  // namespace kvx::cuda
