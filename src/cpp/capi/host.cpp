// The calls that fit kvx into its host: devices, threads, streams and command buffers.
#include "capi/host.h"

#include <atomic>
#include <forward_list>
#include <optional>

#include "backend/current_stream.h"
#include "backend/devices.h"
#include "base/fork_safe_mutex.h"
#include "base/threads.h"
#include "cache/private_api.h"
#include "capi/call.h"
#include "kvx/metal.h"

namespace kvx::capi {
namespace {

class ParallelFor final : public ThreadHost {
 public:
  ParallelFor(kvx_parallel_for host_function, void* host_context, int count = 0)
      : function(host_function), context(host_context), count_(count) {}

  int threads() const noexcept override { return count_; }

  bool run(int threads, void (*work)(void*), void* argument) noexcept override {
    struct Task {
      void (*work)(void*);
      void* argument;
    };
    const auto run_task = [](void* erased_task, size_t /*index*/) {
      const Task& task = *static_cast<Task*>(erased_task);
      task.work(task.argument);
    };
    Task task{work, argument};
    function(context, threads, run_task, &task);
    return true;
  }

  const kvx_parallel_for function;
  void* const context;

 private:
  const int count_;
};

thread_local std::optional<ParallelFor> lent_threads;
std::atomic<ThreadHost*> current_host = nullptr;
// A plain pointer needs no destructor, so calls from a thread's other destructors still find it.
thread_local std::shared_ptr<const CommandHost>* lent_commands = nullptr;

// No ParallelFor is ever destroyed, as a call on another thread may be using it.
ThreadHost* find_or_add_host(kvx_parallel_for function, void* context) {
  static auto& mutex = *new ForkSafeMutex;
  static auto& all = *new std::forward_list<ParallelFor>;
  const std::lock_guard lock(mutex);
  for (ParallelFor& known : all) {
    if (known.function == function && known.context == context) return &known;
  }
  return &all.emplace_front(function, context);
}

}  // namespace

ThreadHost* supplied_threads() { return lent_threads ? &*lent_threads : current_host.load(); }

const CommandHost* supplied_commands() { return lent_commands ? lent_commands->get() : nullptr; }

}  // namespace kvx::capi

using namespace kvx;
using namespace kvx::capi;

kvx_status kvx_check_device(const char* device) {
  return Call::run(__func__,
                   [&](const Call& call) { parse_device(call.string("device", device)); });
}

kvx_status kvx_set_num_threads(int64_t count) {
  return Call::run(__func__, [&](const Call&) { set_num_threads(count); });
}

int64_t kvx_get_num_threads() {
  int64_t count = 1;
  Call::run(__func__, [&](const Call&) { count = get_num_threads(); });
  return count;
}

kvx_status kvx_set_parallel_for(kvx_parallel_for function, void* context) {
  return Call::run(__func__, [&](const Call&) {
    current_host = function ? find_or_add_host(function, context) : nullptr;
  });
}

kvx_status kvx_lend_threads(kvx_parallel_for function, void* context, int64_t count) {
  return Call::run(__func__, [&](const Call& call) {
    if (function) {
      check_within(call.function(), "count", count, 1, kMaxThreads);
      lent_threads.emplace(function, context, static_cast<int>(count));
    } else if (count == 0) {
      lent_threads.reset();
    } else {
      fail(call.function(), ": count is ", count, " but function is null. Pass one, or count 0.");
    }
  });
}

kvx_status kvx_set_cuda_stream(void* stream, int32_t device) {
  return Call::run(__func__, [&](const Call& call) {
    check_available(cuda_device(device));
    choose_stream(call.function(), device, stream);
  });
}

kvx_status kvx_cuda_synchronize(int32_t device) {
  return Call::run(__func__, [&](const Call&) { cuda_synchronize(device); });
}

kvx_status kvx_set_metal_commands(void* command_buffer, void* encoder) {
  return Call::run(__func__, [&](const Call&) {
    std::shared_ptr<const CommandHost>* next = nullptr;
    if (command_buffer || encoder) {
      next = new auto(core::borrow_metal_commands(command_buffer, encoder));
    }
    delete std::exchange(lent_commands, next);
  });
}

kvx_status kvx_cache_metal_buffers(kvx_cache* cache, kvx_tensor** buffers, int64_t capacity,
                                   int64_t* count) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("count", count) = 0;
    call.list("buffers", buffers, capacity);
    const std::vector<Tensor> all = metal_buffers(*call.object(cache));
    call.return_tensor_list({buffers, static_cast<size_t>(capacity)}, all);
    *count = std::ssize(all);
  });
}

kvx_status kvx_cache_compile(kvx_cache* cache, const kvx_compile_options* options) {
  return Call::run(__func__, [&](const Call& call) {
    const kvx_compile_options fields = call.options("options", options, kvx_compile_defaults(0, 0));
    compile_pipelines(*call.object(cache), {.query_heads = fields.query_heads,
                                            .queries = fields.queries,
                                            .has_mask = fields.has_mask != 0,
                                            .has_softcap = fields.has_softcap != 0,
                                            .has_alibi = fields.has_alibi != 0});
  });
}
