#include <algorithm>

#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cpu/backend.h"
#include "cpu/manager.h"
#include "cpu/operations.h"
#include "cpu/transfer.h"

namespace kvx::cpu {
namespace {

// Conversions come in many small calls, so they keep the kernels that the first one found.
const Kernels& converters() {
  static const Kernels& kernels = chosen_kernels();
  return kernels;
}

// Runs a kernel that stores or gathers tokens over plain arrays, cut into rows that it can take.
void transfer_values(TransferKernel kernel, std::byte* codes, DType dtype, float* values,
                     int64_t count) {
  constexpr int32_t kOnlyBlock = 0;
  const Segment one_token{.blocks = &kOnlyBlock, .end = 1, .count = 1, .batch = 0, .first = 0};
  for (int64_t done = 0; done < count; done += kMaxDim) {
    const StoredRows stored{.format = plain_format(dtype).value(),
                            .heads = 1,
                            .dim = static_cast<int>(std::min(kMaxDim, count - done)),
                            .block_size = 1,
                            .codes = codes + done * dtype.bytes()};
    kernel(stored, {.data = values + done, .dim_stride = sizeof(float)}, one_token);
  }
}

class CpuDevice final : public HostDevice {
 public:
  std::string hardware_name() const override {
    return text("CPU with ", instruction_set(), " kernels");
  }
  std::unique_ptr<KVCacheManager> make_manager() override {
    return std::make_unique<CpuKVCacheManager>();
  }

  bool shares_host_memory() const override { return true; }
  Tensor allocate(const Tensor& like) override { return allocate_host(like); }
  Tensor copy_here(const Tensor& tensor) override { return clone_host(tensor); }
  std::optional<Tensor> host_view(const Tensor& tensor) override { return tensor; }
  Tensor download(const Tensor& tensor) override { return clone_host(tensor); }
  bool can_stop_kernels() const override { return true; }
  Operations* operations() override { return &operations_; }

  void widen(float* to, const std::byte* from, DType dtype, int64_t count) override {
    transfer_values(converters().gather, const_cast<std::byte*>(from), dtype, to, count);
  }
  void narrow(std::byte* to, DType dtype, const float* from, int64_t count) override {
    transfer_values(converters().store, to, dtype, const_cast<float*>(from), count);
  }
  void move_centred(const CentredMoveJob& job) noexcept override {
    run_centred_moves(converters(), job);
  }

  std::vector<std::string_view> instruction_sets() const override {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
    return names;
  }
  std::string_view instruction_set() const override { return chosen_kernels().name; }

 private:
  CpuOperations operations_;
};

}  // namespace

int count_devices() { return 1; }

std::string why_unusable(int) { return {}; }

Device& open_device(int) {
  // The device is never destroyed, as tensors may outlive static destructors.
  static CpuDevice* const device = new CpuDevice;
  return *device;
}

}  // namespace kvx::cpu
