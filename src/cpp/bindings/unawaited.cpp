#include "bindings/unawaited.h"

#include <deque>
#include <exception>

#include "backend/device.h"
#include "bindings/parts.h"

namespace kvx::python {
namespace {

// A call whose work may not have run yet, with the owners of its tensors.
struct SentCall {
  std::shared_ptr<const Mark> done;
  std::vector<std::shared_ptr<const void>> owners;
};

// The functions of torch's and of the system's through which a program encodes for torch's stream.
struct TorchStream {
  void* (*get_command_buffer)();
  void* (*get_dispatch_queue)();
  void (*commit)();
  void (*dispatch_sync)(void* queue, void* context, void (*work)(void*));
};

thread_local bool is_in_no_wait_block = false;
// These are never destroyed, as dropping an owner may need the interpreter.
auto& sent_calls = *new std::deque<SentCall>;
auto& first_failure = *new std::exception_ptr;
TorchStream torch_stream_functions = {};

// No exception may cross the system's dispatch queue.
void run_in_torch_queue(const std::function<void()>& work) {
  struct Task {
    const std::function<void()>& work;
    std::exception_ptr error;
  } task{work, nullptr};
  const auto run = [](void* erased) {
    Task& running = *static_cast<Task*>(erased);
    try {
      running.work();
    } catch (...) {
      running.error = std::current_exception();
    }
  };
  torch_stream_functions.dispatch_sync(torch_stream_functions.get_dispatch_queue(), &task, run);
  if (task.error) std::rethrow_exception(task.error);
}

const CommandHost& torch_host() {
  // Asking for the command buffer ends the encoder that torch may have open.
  const auto lend = [](const std::function<void(const OpenCommands&)>& encode) {
    run_in_torch_queue(
        [&] { encode({.command_buffer = torch_stream_functions.get_command_buffer()}); });
  };
  const auto commit = [] { run_in_torch_queue(torch_stream_functions.commit); };
  static const auto& host = *new CommandHost{.lend = lend, .commit = commit};
  return host;
}

void drop_finished_sent_calls() {
  // Dropping a tensor may run any Python code, so that waits until the loop is over.
  std::vector<SentCall> finished;
  while (!sent_calls.empty() && sent_calls.front().done->is_reached()) {
    finished.push_back(std::move(sent_calls.front()));
    sent_calls.pop_front();
    try {
      finished.back().done->wait();
    } catch (const DeviceError&) {
      if (!first_failure) first_failure = std::current_exception();
    }
  }
}

// All addresses are 0 to go back to waiting for torch.
void connect_mps(uintptr_t get_command_buffer, uintptr_t get_dispatch_queue, uintptr_t commit,
                 uintptr_t dispatch_sync) {
  const auto set = []<class Function>(Function& function, uintptr_t address) {
    function = reinterpret_cast<Function>(address);
  };
  set(torch_stream_functions.get_command_buffer, get_command_buffer);
  // Work that was encoded earlier may still have to be committed.
  if (!get_command_buffer) return;
  set(torch_stream_functions.get_dispatch_queue, get_dispatch_queue);
  set(torch_stream_functions.dispatch_sync, dispatch_sync);
  set(torch_stream_functions.commit, commit);
}

}  // namespace

bool asks_for_no_wait() { return is_in_no_wait_block; }

void finish_torch_work() { nb::module_::import_("torch").attr("mps").attr("synchronize")(); }

bool unawaited_calls_succeed() {
  if (!sent_calls.empty()) {
    std::vector<std::shared_ptr<const Mark>> marks;
    for (const SentCall& call : sent_calls) marks.push_back(call.done);
    const ReleasedGil released;
    for (const auto& mark : marks) {
      try {
        mark->wait();
      } catch (const DeviceError&) {
        // Whichever thread drops the call notes this.
      }
    }
  }
  drop_finished_sent_calls();
  return !first_failure;
}

void finish_unawaited_calls() {
  if (!unawaited_calls_succeed()) std::rethrow_exception(std::exchange(first_failure, nullptr));
}

UnawaitedCall::UnawaitedCall(SharedArguments& arguments, bool may_skip_wait)
    : arguments_(arguments) {
  const bool skips_wait = may_skip_wait && asks_for_no_wait();
  const bool follows_torch =
      skips_wait && arguments.other_owners.empty() && torch_stream_functions.get_command_buffer;
  if (skips_wait && !arguments.has_torch_tensors) {
    scope_.emplace(&request_);
    return;
  }
  finish_unawaited_calls();
  if (follows_torch) {
    request_.host = &torch_host();
    scope_.emplace(&request_);
  } else if (arguments.has_torch_tensors) {
    finish_torch_work();
  }
}

// torch orders all later uses of its own tensors, and of their memory.
UnawaitedCall::~UnawaitedCall() {
  scope_.reset();
  if (!request_.done || request_.host) return;
  try {
    sent_calls.push_back({request_.done, std::move(arguments_.other_owners)});
    drop_finished_sent_calls();
  } catch (const std::bad_alloc&) {
    // The launches hold the buffers, so the call's tensors stay readable.
  }
}

void bind_unawaited(nb::module_& module) {
  module.def("set_no_wait", [](bool asks) { return std::exchange(is_in_no_wait_block, asks); });
  module.def("finish_unawaited_calls", finish_unawaited_calls);
  module.def("connect_mps", connect_mps);
}

}  // namespace kvx::python
