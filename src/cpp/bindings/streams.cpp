#include "bindings/streams.h"

#include <deque>
#include <map>

#include "backend/devices.h"
#include "bindings/parts.h"

namespace kvx::python {
namespace {

// Far more than CUDA itself queues up, so this waits only for a stream that is held up.
constexpr size_t kMostPendingCalls = 8192;

struct Pending {
  std::shared_ptr<const Mark> done;
  std::vector<std::shared_ptr<const void>> owners;
};

// By device and stream. Never destroyed, as the owners may need the interpreter.
auto& pending_calls = *new std::map<std::pair<int, void*>, std::deque<Pending>>;

void drop_finished(int device) {
  // Dropping a tensor may run any Python code, so that comes last.
  std::vector<Pending> finished;
  for (auto entry = pending_calls.begin(); entry != pending_calls.end();) {
    std::deque<Pending>& calls = entry->second;
    while (entry->first.first == device && !calls.empty() && calls.front().done->is_reached()) {
      finished.push_back(std::move(calls.front()));
      calls.pop_front();
    }
    entry = calls.empty() ? pending_calls.erase(entry) : std::next(entry);
  }
}

void* stream_of(uintptr_t handle) { return reinterpret_cast<void*>(handle == 1 ? 0 : handle); }

}  // namespace

void* current_stream(int device) {
  const std::optional<void*> chosen = chosen_stream(device);
  return chosen ? *chosen : torch_stream(device);
}

Readiness::Readiness(DLDevice device) {
  const ScopedCudaStream stream(current_stream(device.device_id), device.device_id);
  mark = get_streams(device).mark();
}

void Readiness::lend(const Tensor& tensor, void* stream) const {
  const ScopedCudaStream consumer(stream, tensor.device.device_id);
  Streams& gpu = get_streams(tensor.device);
  if (mark) gpu.wait_for_mark(*mark);
  gpu.note_foreign_use(tensor, false);
}

StreamedCall::StreamedCall(DLDevice device, Borrowed& borrowed)
    : gpu_(get_streams(device)),
      index_(device.device_id),
      stream_(current_stream(index_), index_),
      borrowed_(borrowed) {
  for (const auto& point : borrowed.points) {
    if (point->mark) gpu_.wait_for_mark(*point->mark);
  }
}

StreamedCall::~StreamedCall() {
  if (borrowed_.owners.empty()) return;
  try {
    // A graph's tensors are for its maker to keep.
    const std::shared_ptr<const Mark> done = gpu_.mark();
    if (!done) return;
    for (const auto& point : borrowed_.points) point->mark = done;
    std::deque<Pending>& calls = pending_calls[{index_, ScopedCudaStream::current(index_)}];
    calls.push_back({done, std::move(borrowed_.owners)});
    if (calls.size() > kMostPendingCalls) {
      const std::shared_ptr<const Mark> oldest = calls.front().done;
      const ReleasedGil released;
      oldest->wait();
    }
    drop_finished(index_);
  } catch (const std::exception&) {
    // The GPU has failed, and says so again in the next call.
  }
}

void bind_streams(nb::module_& module) {
  // In DLPack's numbers, where 1 is the legacy default stream.
  module.def("current_stream", [](int device) {
    return std::max<uintptr_t>(reinterpret_cast<uintptr_t>(current_stream(device)), 1);
  });
  define<2>(module, "choose_stream", [](int device, std::optional<uintptr_t> stream) {
    const std::optional<void*> earlier = chosen_stream(device);
    choose_stream("stream", device, stream ? std::optional(stream_of(*stream)) : std::nullopt);
    return earlier ? std::optional(reinterpret_cast<uintptr_t>(*earlier)) : std::nullopt;
  });
  module.def("read_all", [](const Array& bytes) {
    const Tensor& tensor = bytes.tensor;
    Call("read_all", tensor.device).run([&] { get_streams(tensor.device).read_all(tensor); });
  });
  module.def("synchronize", [](int device) {
    try {
      Call("synchronize", cuda_device(device)).run([&] { cuda_synchronize(device); });
    } catch (const std::out_of_range&) {
      drop_finished(device);
      throw;
    }
    drop_finished(device);
  });
}

}  // namespace kvx::python
