// Registers the kernels. The stock ones have no key, so those with a key outrank them, and a node
// whose types or dim orders match no key stays stock.
#include <executorch/runtime/core/event_tracer_hooks.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/log.h>

#include <atomic>
#include <cstring>
#include <new>
#include <string>

#include "attend.h"
#include "call.h"
#include "include/kvx/executorch.h"

namespace kvx::executorch_host {
namespace {

using Context = runtime::KernelRuntimeContext;

struct Operator {
  const char* name;
  int tensors_before_mask;
  Call (*read)(Arguments);
};

constexpr Operator kCustomSdpa = {"llama::custom_sdpa.out", 3, read_custom_sdpa};
constexpr Operator kSdpaWithKvCache = {"llama::sdpa_with_kv_cache.out", 5, read_sdpa_with_kv_cache};

std::atomic<int64_t> served_nodes = 0;

runtime::OpFunction find_kernel(const char* name, runtime::KernelKey key) {
  for (const runtime::Kernel& kernel : runtime::get_registered_kernels()) {
    if (std::strcmp(kernel.name_, name) == 0 && kernel.kernel_key_ == key) return kernel.op_;
  }
  return nullptr;
}

void fail(Context& context, runtime::Error error, [[maybe_unused]] const Operator& op,
          [[maybe_unused]] const char* reason) {
  ET_LOG(Error, "kvx: %s: %s", op.name, reason);
  context.fail(error);
}

void serve(const Operator& op, Context& context, Arguments arguments) {
  runtime::EventTracer* tracer = context.internal_event_tracer();
  const runtime::internal::EventTracerProfileOpScope profiled(tracer, op.name);
  attend(op.read(arguments));
  runtime::internal::event_tracer_log_evalue(tracer, *arguments[arguments.size() - 1]);
  served_nodes.fetch_add(1, std::memory_order_relaxed);
}

void leave_to_stock(const Operator& op, Context& context, Arguments arguments, const char* reason) {
  if (const runtime::OpFunction stock = find_kernel(op.name, runtime::KernelKey())) {
    stock(context, arguments);
    return;
  }
  const std::string advice = "link ExecuTorch's custom_ops, as kvx cannot serve this call: ";
  fail(context, runtime::Error::NotSupported, op, (advice + reason).c_str());
}

void serve_or_leave(const Operator& op, Context& context, Arguments arguments) {
  try {
    serve(op, context, arguments);
  } catch (const std::invalid_argument& beyond_limits) {
    leave_to_stock(op, context, arguments, beyond_limits.what());
  }
}

// ExecuTorch is built without exceptions, so none may leave a kernel.
template <const Operator& op>
void kernel(Context& context, Arguments arguments) noexcept {
  try {
    serve_or_leave(op, context, arguments);
  } catch (const BadCall& error) {
    fail(context, runtime::Error::InvalidArgument, op, error.what());
  } catch (const std::bad_alloc&) {
    fail(context, runtime::Error::MemoryAllocationFailed, op, "there is no memory for the call.");
  } catch (const std::exception& error) {
    fail(context, runtime::Error::Internal, op, error.what());
  }
}

// A key lists the type and the dim order of each tensor among the arguments.
std::string key_text(const Operator& op, aten::ScalarType type, bool has_mask) {
  const auto type_text = [](aten::ScalarType type) { return std::to_string(int(type)); };
  const std::string rows = type_text(type) + ";0,1,2,3";
  std::string key = "v1/";
  for (int i = 0; i < op.tensors_before_mask; ++i) key += rows + "|";
  if (has_mask) key += type_text(aten::ScalarType::Float) + ";0,1|";
  // `out` comes twice: as an argument, and as the result.
  return key + rows + "|" + rows;
}

template <const Operator& op>
void register_operator() {
  using aten::ScalarType;
  for (const ScalarType type : {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16}) {
    for (const bool has_mask : {false, true}) {
      const std::string key = key_text(op, type, has_mask);
      // Two libraries of one program may both hold kvx, and registering twice aborts.
      if (find_kernel(op.name, runtime::KernelKey(key.c_str()))) continue;
      // The registry points at the key's text for as long as the program runs.
      char* kept = new char[key.size() + 1];
      std::memcpy(kept, key.c_str(), key.size() + 1);
      // Registration aborts if it fails, so its result says nothing.
      (void)runtime::register_kernel(
          runtime::Kernel(op.name, runtime::KernelKey(kept), kernel<op>));
    }
  }
}

struct Registration {
  Registration() {
    register_operator<kCustomSdpa>();
    register_operator<kSdpaWithKvCache>();
  }
} registration;

}  // namespace
}  // namespace kvx::executorch_host

// target.cmake makes the linker ask for this function, which keeps `registration` in the program.
int64_t kvx_executorch_served_nodes(void) {
  return kvx::executorch_host::served_nodes.load(std::memory_order_relaxed);
}
