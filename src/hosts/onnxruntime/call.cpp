#include "hosts/onnxruntime/call.h"

#include <memory>

#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort {

std::optional<Tensor> Call::optional_input(size_t index) const {
  size_t count = 0;
  check(api_, abi::KernelContext_GetInputCount(api_, context_, &count));
  if (index >= count) return {};
  const abi::Value* value = nullptr;
  check(api_, abi::KernelContext_GetInput(api_, context_, index, &value));
  if (!value) return {};
  return view(value);
}

Tensor Call::input(size_t index) const {
  const std::optional<Tensor> tensor = optional_input(index);
  if (!tensor) fail("input ", index, " is missing. Connect it.");
  return *tensor;
}

Tensor Call::output(size_t index, std::initializer_list<int64_t> shape) const {
  abi::Value* value = nullptr;
  check(api_,
        abi::KernelContext_GetOutput(api_, context_, index, shape.begin(), shape.size(), &value));
  if (!value) fail("output ", index, " is missing. Name it.");
  return view(value);
}

void Call::log(const std::string& message) const {
  const abi::Logger* logger = nullptr;
  check(api_, abi::KernelContext_GetLogger(api_, context_, &logger));
  abi::Severity least;
  check(api_, abi::Logger_GetLoggingSeverityLevel(api_, logger, &least));
  if (least != abi::Severity::kVerbose) return;
  check(api_, abi::Logger_LogMessage(api_, logger, least, message.c_str(), "kvx", 0, "compute"));
}

bool Call::run(int threads, void (*work)(void*), void* argument) noexcept {
  struct Job {
    void (*work)(void*);
    void* argument;
  };
  Job job{work, argument};
  const auto run_job = [](void* erased, size_t) {
    const Job& job = *static_cast<Job*>(erased);
    job.work(job.argument);
  };
  return succeeded(api_, abi::KernelContext_ParallelFor(api_, context_, run_job, threads, 0, &job));
}

Tensor Call::view(const abi::Value* value) const {
  abi::TensorInfo* info = nullptr;
  check(api_, abi::GetTensorTypeAndShape(api_, value, &info));
  const auto release = [&](abi::TensorInfo* owned) {
    abi::ReleaseTensorTypeAndShapeInfo(api_, owned);
  };
  const std::unique_ptr<abi::TensorInfo, decltype(release)> owner(info, release);

  size_t axes = 0;
  check(api_, abi::GetDimensionsCount(api_, info, &axes));
  if (axes > Tensor::kMaxAxes) fail("a tensor has ", axes, " axes but must have at most 4.");
  Tensor tensor;
  tensor.dtype = element_type(api_, info);
  tensor.ndim = static_cast<int>(axes);
  check(api_, abi::GetDimensions(api_, info, tensor.shape.data(), axes));
  tensor.set_row_major_strides();
  // This version of the interface has no function that only reads.
  check(api_, abi::GetTensorMutableData(api_, const_cast<abi::Value*>(value), &tensor.data));
  return tensor;
}

}  // namespace kvx::ort
