#include "bindings/torch.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

#include "backend/devices.h"
#include "base/threads.h"
#include "bindings/array.h"
#include "bindings/capsule.h"

namespace kvx::python {
namespace {

class OpenMpHost final : public ThreadHost {
 public:
  // Finds the runtime among the libraries that `path`, which is loaded, depends on.
  bool connect(const char* path) {
    void* const library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    parallel_ = reinterpret_cast<Parallel>(dlsym(library, "GOMP_parallel"));
    team_size_ = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_max_threads"));
    return parallel_ && team_size_;
  }

  bool run(int threads, void (*work)(void*), void* argument) noexcept override {
    const int team = team_size_();
    if (team == 1 || (team < threads && threads_were_set())) return false;
    // Always the whole team: a smaller one makes the runtime end threads that torch then restarts.
    parallel_(work, argument, 0, 0);
    return true;
  }

 private:
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel parallel_ = nullptr;
  int (*team_size_)() = nullptr;
};

PyObject* tensor_type = nullptr;  // kept for good
const DLPackExchangeAPI* exchange = nullptr;
std::atomic<ThreadHost*> host = nullptr;
std::atomic<bool> forked = false;
bool uses_cuda = false;  // asking for a stream any sooner would make torch open the GPU

const DLPackExchangeAPI* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

bool connect_torch(nb::handle type, nb::bytes library) {
  if (!tensor_type) {
    exchange = find_exchange_api(type);
    tensor_type = type.inc_ref().ptr();
    if (auto* openmp = new OpenMpHost; openmp->connect(library.c_str())) host = openmp;
  }
  return exchange != nullptr;
}

// On the CPU, unless it `stays`.
nb::object to_torch(nb::handle_t<Array> given, bool stays) {
  if (!exchange) throw std::invalid_argument("this torch has no DLPack exchange API");
  const bool moves = !stays && nb::cast<const Array&>(given).tensor.device.device_type != kDLCPU;
  const nb::object placed = moves ? given.attr("to")("cpu") : nb::borrow(given);
  const Array& array = nb::cast<const Array&>(placed);
  if (array.ready) {
    uses_cuda = true;
    array.ready->lend(array.tensor, torch_stream(array.tensor.device.device_id));
  }
  void* object = nullptr;
  if (exchange->managed_tensor_to_py_object_no_sync(lend(array.tensor, false), &object) != 0) {
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace

std::optional<Tensor> take_torch_tensor(nb::handle object) {
  if (!exchange || object.type().ptr() != tensor_type) return std::nullopt;
  DLManagedTensorVersioned* managed = nullptr;
  if (exchange->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
    PyErr_Clear();  // the slow path explains it
    return std::nullopt;
  }
  Tensor tensor = adopt(managed);
  if (!is_host(tensor.device)) {
    // Without streams, the slow path has to wait for torch's work on that device.
    if (!find_streams(tensor.device)) return std::nullopt;
    uses_cuda = true;
    // The slow path orders torch's stream before another.
    const int device = tensor.device.device_id;
    if (current_stream(device) != torch_stream(device)) return std::nullopt;
  }
  // DLPack cannot say that a tensor is lazily conjugated or negated. Only complex tensors and their
  // imaginary parts are, and those have no stride of 1. The slow path resolves them.
  bool has_unit_stride = tensor.dtype.code != kDLFloat;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    has_unit_stride |= tensor.strides[axis] == 1 && tensor.shape[axis] > 1;
  }
  if (tensor.dtype.code == kDLComplex || !has_unit_stride) return std::nullopt;
  return tensor;
}

void* torch_stream(int device) {
  if (!uses_cuda) return nullptr;
  if (!exchange) {
    const nb::object stream =
        nb::module_::import_("torch").attr("cuda").attr("current_stream")(device);
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(stream.attr("cuda_stream")));
  }
  void* stream = nullptr;
  if (exchange->current_work_stream(cuda_device(device).device_type, device, &stream) != 0)
    throw nb::python_error();
  return stream;
}

ThreadHost* torch_threads() { return forked ? nullptr : host.load(); }

void bind_torch(nb::module_& module) {
  // GNU OpenMP waits for ever in a child for the threads that only its parent has.
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  module.def("follow_torch_streams", [] { uses_cuda = true; });
  module.def("connect_torch", connect_torch);
  module.def("to_torch", [](nb::handle_t<Array> array) { return to_torch(array, false); });
  module.def("to_torch_on_gpu", [](nb::handle_t<Array> array) { return to_torch(array, true); });
}

}  // namespace kvx::python
