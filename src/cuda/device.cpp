#include "cuda/device.h"

#include <mutex>
#include <utility>

#include "base/host_tensor.h"
#include "cuda/manager.h"
#include "cuda/ops.h"
#include "kvx/cuda.h"

namespace kvx::cuda {
namespace {

class CudaDevice final : public StreamedDevice {
 public:
  explicit CudaDevice(int index) : gpu_(index) {}

  std::string name() const override { return gpu_.name; }
  std::unique_ptr<KVCacheManager> make_manager() override {
    return std::make_unique<CudaKVCacheManager>(gpu_);
  }

  std::shared_ptr<const Mark> mark() override {
    const Work work(gpu_, Work::kAllowCapture);
    if (work.is_captured()) return nullptr;
    const auto event = std::make_shared<Event>(gpu_);
    event->record(work.stream);
    return event;
  }

  void follow(const Mark& mark) override {
    const Work work(gpu_, Work::kAllowCapture);
    if (!work.is_captured()) static_cast<const Event&>(mark).hold_back(work.stream);
  }

  std::shared_ptr<const Mark> signal() override { return Signal::after(Work(gpu_).stream); }

  std::atomic<uint32_t>& make_counter() override {
    const InContext current(gpu_);
    const std::lock_guard lock(counters_mutex_);
    if (counters_.empty()) {
      constexpr size_t kEach = 1024;
      void* page;
      check(driver().cuMemHostAlloc(&page, kEach * sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP),
            "pin memory");
      counters_ = {static_cast<uint32_t*>(page), kEach};
    }
    return *new (std::exchange(counters_, counters_.subspan(1)).data()) std::atomic<uint32_t>(0);
  }

  void hold(const std::atomic<uint32_t>& counter, uint32_t value) override {
    const Work work(gpu_);
    check(driver().cuStreamWaitValue32(work.stream, address_of(&counter), value,
                                       CU_STREAM_WAIT_VALUE_GEQ),
          "make the stream wait");
  }

  void synchronize() override {
    const Work work(gpu_);
    gpu_.allocator.has_remains() ? gpu_.allocator.collect()
                                 : check(driver().cuCtxSynchronize(), "run earlier work");
    raise_fault(gpu_);
  }

  void lend(const Tensor& tensor, bool to_any_stream) override {
    const StreamId stream =
        to_any_stream ? kAnyStream : Work(gpu_, Work::kAllowCapture).stream_id();
    gpu_.allocator.note_use(tensor.bytes(), stream);
  }

  Tensor allocate(const Tensor& like) override { return Work(gpu_).allocate(like); }
  Tensor copy_here(const Tensor& tensor) override { return Work(gpu_).copy_here(tensor); }
  Tensor copy_to_host(const Tensor& tensor) override {
    Tensor copy = Work(gpu_).copy_to_host(tensor);
    raise_fault(gpu_);
    return copy;
  }

  void fill(const Tensor& tensor, uint8_t byte) override {
    const Work work(gpu_);
    if (tensor.size() == 0) return;
    check(driver().cuMemsetD8Async(address_of(tensor.bytes()), byte, row_major_bytes(tensor),
                                   work.stream),
          "fill a tensor");
  }

  void read_all(const Tensor& tensor) override {
    Work work(gpu_);
    work.use(tensor.bytes(), 16);
    const ReadArguments job{tensor.bytes(), row_major_bytes(tensor) / 16,
                            work.scratch<uint32_t>(1)};
    work.launch(gpu_.kernels.read_all, job, {16 * gpu_.multiprocessors, 1, 1});
  }

  void read_bytes(void* to, const void* from, int64_t bytes) override {
    const ScopedCudaStream own(gpu_.copies, gpu_.index);
    Work(gpu_).read(to, from, bytes);
  }

  void write_bytes(void* to, const void* from, int64_t bytes) override {
    const ScopedCudaStream own(gpu_.copies, gpu_.index);
    Work work(gpu_);
    work.write(to, from, bytes);
    work.wait();
  }

  void store_rows(std::span<const Tensor, 2> rows, std::span<const Tensor, 2> pools,
                  const Tensor& targets, int64_t slots) override {
    Work work(checked_gpu(), Work::kAllowCapture);
    cuda::store_rows(work, rows, pools, targets, slots);
  }
  void copy_rows(std::span<const Tensor> pools, const Tensor& dst, const Tensor& src,
                 int64_t slots) override {
    Work work(checked_gpu());
    cuda::copy_rows(work, pools, dst, src, slots);
  }
  void accept_drafts(const DraftJob& job) override {
    Work work(checked_gpu());
    cuda::accept_drafts(work, job);
  }
  void attend(const AttendJob& job, const DeviceTables* tables) override {
    Work work(checked_gpu());
    attend_pools(work, job, tables);
  }
  void merge(const MergeJob& job) override {
    Work work(checked_gpu());
    merge_results(work, job);
  }
  void rotate(const Tensor& rows) override {
    Work work(checked_gpu());
    const auto dim = static_cast<int>(rows.shape[rows.ndim - 1]);
    const RotateArguments job{reinterpret_cast<uint8_t*>(rows.bytes()), rows.size() / dim,
                              element_of(rows.dtype), dim};
    work.launch_rows(gpu_.kernels.rotate_rows, job, job.rows, dim);
  }

 private:
  // A caller that synchronizes by other means learns of a bad index in its next operation.
  Gpu& checked_gpu() {
    if (!is_forked_child()) raise_fault(gpu_);
    return gpu_;
  }

  Gpu gpu_;
  std::mutex counters_mutex_;
  std::span<uint32_t> counters_;  // unused
};

}  // namespace

int gpu_count() { return driver().gpus; }

StreamedDevice& device(int index) {
  struct Entry {
    std::once_flag once;
    CudaDevice* device = nullptr;
  };
  static Entry* const entries = new Entry[gpu_count()];
  Entry& entry = entries[index];
  std::call_once(entry.once, [&] { entry.device = new CudaDevice(index); });
  return *entry.device;
}

}  // namespace kvx::cuda
