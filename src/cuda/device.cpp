#include <mutex>

#include "base/host_tensor.h"
#include "cuda/backend.h"
#include "cuda/manager.h"
#include "cuda/ops.h"
#include "cuda/streams.h"
#include "kvx/cuda.h"

namespace kvx::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : Device({kDLCUDA, index}), gpu_(index) {}

  std::string hardware_name() const override { return gpu_.name; }
  std::unique_ptr<KVCacheManager> make_manager() override {
    return std::make_unique<CudaKVCacheManager>(gpu_);
  }

  bool shares_host_memory() const override { return false; }
  Tensor allocate(const Tensor& like) override { return Work(gpu_).allocate(like); }
  Tensor copy_here(const Tensor& tensor) override { return Work(gpu_).copy_here(tensor); }
  std::optional<Tensor> host_view(const Tensor&) override { return std::nullopt; }
  Tensor download(const Tensor& tensor) override {
    Tensor copy = Work(gpu_).copy_to_host(tensor);
    raise_fault(gpu_);
    return copy;
  }

  void fill(const Tensor& row_major, uint8_t byte) override {
    const Work work(gpu_);
    if (row_major.size() == 0) return;
    check(driver().cuMemsetD8Async(address_of(row_major.bytes()), byte, row_major_bytes(row_major),
                                   work.stream),
          "fill a tensor");
    streams_.mark()->wait();
  }

  void read_bytes(void* to_host, const void* from_device, int64_t bytes) override {
    if (bytes == 0) return;
    const ScopedCudaStream copy_stream(gpu_.copies, gpu_.index);
    Work(gpu_).read(to_host, from_device, bytes);
  }

  void write_bytes(void* to_device, const void* from_host, int64_t bytes) override {
    if (bytes == 0) return;
    const ScopedCudaStream copy_stream(gpu_.copies, gpu_.index);
    Work work(gpu_);
    work.write(to_device, from_host, bytes);
    work.wait();
  }

  Streams* streams() override { return &streams_; }
  Operations* operations() override { return &operations_; }

 private:
  Gpu gpu_;
  CudaStreams streams_{gpu_};
  CudaOperations operations_{gpu_};
};

}  // namespace

int count_devices() { return driver().gpus; }

Device& open_device(int index) {
  struct Entry {
    std::once_flag once;
    CudaDevice* device = nullptr;
  };
  static Entry* const entries = new Entry[count_devices()];
  Entry& entry = entries[index];
  std::call_once(entry.once, [&] { entry.device = new CudaDevice(index); });
  return *entry.device;
}

}  // namespace kvx::cuda
