// One run of a node: its tensors, and the threads that ONNX Runtime lends to it.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "hosts/onnxruntime/abi.h"
#include "hosts/onnxruntime/errors.h"
#include "kvx/tensor.h"
#include "kvx/threads.h"

namespace kvx::ort {

// The runtime does not say how many threads it has, so kvx splits its work for every usable CPU.
// A smaller pool then takes several shares in turn.
class Call final : public ThreadHost {
 public:
  Call(const abi::Api* api, abi::KernelContext* context) : api_(api), context_(context) {}

  std::optional<Tensor> optional_input(size_t index) const;
  Tensor input(size_t index) const;
  Tensor output(size_t index, std::initializer_list<int64_t> shape) const;

  // Writes to the session's log, if that is verbose.
  void log(const std::string& message) const;

  // Calls task(0) to task(count - 1), which must not throw. `bytes` is about how much they write.
  template <class Task>
  void for_each(int64_t count, int64_t bytes, Task task) const {
    if (bytes < kLeastParallelBytes) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    const auto run_task = [](void* erased, size_t index) { (*static_cast<Task*>(erased))(index); };
    check(api_, abi::KernelContext_ParallelFor(api_, context_, run_task, count, 0, &task));
  }

  bool run(int threads, void (*work)(void*), void* argument) noexcept override;

 private:
  // Less than this is written sooner than another thread can be told to help.
  static constexpr int64_t kLeastParallelBytes = 64 << 10;

  Tensor view(const abi::Value* value) const;

  const abi::Api* api_;
  abi::KernelContext* context_;
};

}  // namespace kvx::ort
