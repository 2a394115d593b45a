// Calls a kernel of ExecuTorch's registry with any arguments, also those that no export would give.
#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/core/exec_aten/util/dim_order_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <atomic>
#include <deque>
#include <new>
#include <vector>

using namespace executorch::aten;
using namespace executorch::runtime;

// support/executorch_calls.py has the same struct.
struct Argument {
  enum : int32_t { kNone, kInteger, kNumber, kFlag, kTensor } kind;
  int32_t type;
  int64_t integer;
  double number;
  void* data;
  int32_t axes;
  SizesType sizes[4];
  DimOrderType dim_order[4];
  StridesType strides[4];
};

namespace {

// If this is positive, it counts down to an allocation that fails.
std::atomic<int> allocations_to_failure = 0;
int most_tasks = 0;

EValue value_of(Argument& argument, std::deque<TensorImpl>& tensors) {
  switch (argument.kind) {
    case Argument::kInteger:
      return argument.integer;
    case Argument::kNumber:
      return argument.number;
    case Argument::kFlag:
      return argument.integer != 0;
    case Argument::kTensor:
      dim_order_to_stride_nocheck(argument.sizes, argument.dim_order, argument.axes,
                                  argument.strides);
      return Tensor(&tensors.emplace_back(ScalarType(argument.type), argument.axes, argument.sizes,
                                          argument.data, argument.dim_order, argument.strides,
                                          TensorShapeDynamism::DYNAMIC_BOUND));
    default:
      return EValue();
  }
}

}  // namespace

// The linker sends kvx's calls of operator new and of parallel_for through these.
extern "C" {

void* __real__Znwm(size_t bytes);
void* __wrap__Znwm(size_t bytes) {
  if (allocations_to_failure > 0 && --allocations_to_failure == 0) throw std::bad_alloc();
  return __real__Znwm(bytes);
}

#define PARALLEL_FOR(prefix) \
  prefix##_ZN10executorch9extension12parallel_forElllNS_7runtime11FunctionRefIFvllEEE
using Task = FunctionRef<void(int64_t, int64_t)>;

bool PARALLEL_FOR(__real_)(int64_t begin, int64_t end, int64_t grain, Task task);
bool PARALLEL_FOR(__wrap_)(int64_t begin, int64_t end, int64_t grain, Task task) {
  most_tasks = std::max<int>(most_tasks, end - begin);
  return PARALLEL_FOR(__real_)(begin, end, grain, task);
}

// Returns the most tasks that kvx gave ExecuTorch's pool at once in the last call.
int pool_tasks() { return most_tasks; }

// Runs the kernel that a method would choose for the arguments, or else the stock one. Returns
// ExecuTorch's error code.
int run_kernel(const char* name, bool stock, Argument* arguments, int count,
               int failing_allocation) {
  std::deque<TensorImpl> tensors;
  std::deque<EValue> values;
  std::vector<EValue*> stack;
  std::vector<TensorMeta> key;
  for (Argument& argument : Span(arguments, count)) {
    stack.push_back(&values.emplace_back(value_of(argument, tensors)));
    if (argument.kind != Argument::kTensor) continue;
    key.emplace_back(ScalarType(argument.type), Span(argument.dim_order, argument.axes));
  }
  // A method passes the last argument again, as the result.
  stack.push_back(stack.back());
  key.push_back(key.back());

  const auto kernel = get_op_function_from_registry(name, {key.data(), stock ? 0 : key.size()});
  if (!kernel.ok()) return int(kernel.error());
  executorch::extension::MallocMemoryAllocator temporaries;
  KernelRuntimeContext context(nullptr, &temporaries);
  most_tasks = 0;
  allocations_to_failure = failing_allocation;
  kernel.get()(context, {stack.data(), stack.size()});
  allocations_to_failure = 0;
  return int(context.failure_state());
}

}  // extern "C"
