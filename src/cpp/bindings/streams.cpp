#include "bindings/streams.h"

#include <deque>
#include <map>

#include "backend/devices.h"
#include "bindings/parts.h"

namespace kvx::python {
namespace {

// This is far more than CUDA itself queues up, so only a stream that is held up reaches it.
constexpr size_t kMostPendingCalls = 8192;
// DLPack's number for the legacy default stream, whose handle is null.
constexpr uintptr_t kDefaultStreamNumber = 1;

// A call whose work may not have run yet, with the owners of its tensors.
struct PendingCall {
  std::shared_ptr<const Mark> done;
  std::vector<std::shared_ptr<const void>> owners;
};

// The key is a device's index and a stream. The map is never destroyed, as dropping an owner may
// need the interpreter.
auto& pending_calls = *new std::map<std::pair<int, void*>, std::deque<PendingCall>>;

void drop_finished_calls(int device) {
  // Dropping a tensor may run any Python code, so that waits until the loop is over.
  std::vector<PendingCall> finished;
  for (auto entry = pending_calls.begin(); entry != pending_calls.end();) {
    const bool is_on_device = entry->first.first == device;
    std::deque<PendingCall>& calls = entry->second;
    while (is_on_device && !calls.empty() && calls.front().done->is_reached()) {
      finished.push_back(std::move(calls.front()));
      calls.pop_front();
    }
    entry = calls.empty() ? pending_calls.erase(entry) : std::next(entry);
  }
}

void hold_until(std::shared_ptr<const Mark> done, int device,
                std::vector<std::shared_ptr<const void>> owners) {
  std::deque<PendingCall>& calls = pending_calls[{device, ScopedCudaStream::current(device)}];
  calls.push_back({std::move(done), std::move(owners)});
  if (calls.size() <= kMostPendingCalls) return;
  const std::shared_ptr<const Mark> oldest = calls.front().done;
  const ReleasedGil released;
  oldest->wait();
}

uintptr_t current_stream_number(int device) {
  void* const stream = current_stream(device);
  return stream ? reinterpret_cast<uintptr_t>(stream) : kDefaultStreamNumber;
}

// Returns the earlier choice. With no `number`, the thread has chosen no stream.
std::optional<uintptr_t> swap_chosen_stream(int device, std::optional<uintptr_t> number) {
  const std::optional<void*> earlier = chosen_stream(device);
  std::optional<void*> stream;
  if (number) stream = stream_from_number(*number);
  choose_stream("stream", device, stream);
  if (!earlier) return std::nullopt;
  return reinterpret_cast<uintptr_t>(*earlier);
}

void read_all(const Array& bytes) {
  const Tensor& tensor = bytes.tensor;
  Call("read_all", tensor.device).run([&] { get_streams(tensor.device).read_all(tensor); });
}

void synchronize(int device) {
  try {
    Call("synchronize", cuda_device(device)).run([&] { cuda_synchronize(device); });
  } catch (const std::out_of_range&) {
    // A kernel met a bad index, but all the work has run.
    drop_finished_calls(device);
    throw;
  }
  drop_finished_calls(device);
}

}  // namespace

void* stream_from_number(uintptr_t number) {
  return number == kDefaultStreamNumber ? nullptr : reinterpret_cast<void*>(number);
}

void* current_stream(int device) {
  const std::optional<void*> chosen = chosen_stream(device);
  return chosen ? *chosen : torch_stream(device);
}

LatestUse::LatestUse(DLDevice device) {
  const ScopedCudaStream stream(current_stream(device.device_id), device.device_id);
  mark = get_streams(device).mark();
}

void LatestUse::hand_to_stream(const Tensor& tensor, void* stream) const {
  const ScopedCudaStream consumer(stream, tensor.device.device_id);
  Streams& streams = get_streams(tensor.device);
  if (mark) streams.wait_for_mark(*mark);
  streams.note_foreign_use(tensor, /*on_any_stream=*/false);
}

StreamedCall::StreamedCall(DLDevice device, GpuArguments& arguments)
    : streams_(get_streams(device)),
      device_index_(device.device_id),
      stream_(current_stream(device_index_), device_index_),
      arguments_(arguments) {
  for (const auto& use : arguments.latest_uses) {
    if (use->mark) streams_.wait_for_mark(*use->mark);
  }
}

StreamedCall::~StreamedCall() {
  try {
    if (arguments_.owners.empty() && arguments_.latest_uses.empty() && pending_calls.empty())
      return;
    const std::shared_ptr<const Mark> done = streams_.mark();
    // There is no mark while a graph is being captured. Its maker keeps its tensors alive.
    if (!done) return;
    for (const auto& use : arguments_.latest_uses) use->mark = done;
    if (!arguments_.owners.empty()) hold_until(done, device_index_, std::move(arguments_.owners));
    drop_finished_calls(device_index_);
  } catch (const std::exception&) {
    // The GPU has failed, and says so again in the next call.
  }
}

void bind_streams(nb::module_& module) {
  module.def("current_stream", current_stream_number);
  define(module, "choose_stream", swap_chosen_stream);
  module.def("read_all", read_all);
  module.def("synchronize", synchronize);
}

}  // namespace kvx::python
